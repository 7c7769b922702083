// Each kernel's arguments, as plain pointers and sizes. ffi.cpp fills them in, and kernels.cpp runs the kernel.
#pragma once

#include <cstdint>

namespace engine {

// Weights and the KV pool are stored in square blocks of this side. See tile.h.
constexpr int kBlock = 16;
// A panel is two blocks side by side, over a matrix's whole depth. Depth is the axis that a product sums over.
constexpr int kPanel = 2 * kBlock;
// Quantised weights come in runs of this many depths. A scale covers whole runs, or half of one.
constexpr int kRun = 32;
constexpr int kMaxOutputs = 6;

// The values of Activation in kernels/interface.py, in its order.
enum class Activation : int32_t { kNone, kSilu, kGeluTanh, kReluSquared, kSoftCap, kClampedSwiglu, kGelu };

enum class ScaleType { kFloat32, kBfloat16, kFloat16, kE8m0, kE4m3, kInt8 };

// One level of a quantised matrix's scales.
struct ScaleLevel {
  const void* scales;   // [experts, panels, groups, kPanel], or null if the matrix lacks this level
  const void* offsets;  // the same, or null
  ScaleType type;
  int64_t group;  // the number of depths that share a scale
  int64_t groups;
};

// What adapters add to a linear's products, as Addends in kernels/interface.py has it.
struct Addends {
  const int32_t* choices;  // [rows], or null if the call has no addends
  int64_t count;           // the Bs in each stack. A row whose choice is not below this has no addend.
  const float* narrow;     // [rows, width]
  int64_t width, rank, first;
  bool is_bfloat16;  // or else float32
  struct Stack {
    const void* values;  // [count, panels, blocks, 2, words, kBlock]
    int64_t panels;
  } stacks[kMaxOutputs];
};

struct LinearCall {
  const float* inputs;  // [rows / repeats, depth]
  int64_t depth, repeats;
  const int32_t* counts;       // [experts]: how many rows each has
  const int32_t* assignments;  // The rows, sorted by expert; or null if they are in that order already.
  int64_t experts, panels, blocks;
  int bits;               // bits in a weight
  bool floats;            // If set, the weights are float32, bfloat16 or FP8. Otherwise they are integer codes.
  const void* values;     // [experts, panels, blocks, 2, words, kBlock]
  const int8_t* table;    // [16]: what each 4-bit code stands for, or null if that is the code less its zero point
  ScaleLevel fine, coarse;
  const uint8_t* zeros;   // shaped like the fine scales, or null if each is the default
  const int32_t* order;   // [experts, columns]: the input that each depth multiplies, or null
  const float* bias;      // [experts, panels, kPanel], or null
  Activation activation;
  float limit;
  bool gated;  // If set, a panel's first block is the gate of its second, so the panel yields kBlock columns.
  struct Output {
    float* data;  // [rows, width]
    int64_t width;
  } outputs[kMaxOutputs];
  Addends addends;
};

constexpr int kCandidatesAtOnce = 4;

struct QuantizeCall {
  const void* weights;  // [rows, columns], where the columns are whole runs
  bool is_bfloat16;     // or else float32
  const float* importance;  // [columns]
  const float* peak_codes;  // [candidates], as for Backend.quantize in kernels/interface.py
  int64_t rows, columns, candidates;
  int bits;
  uint8_t* codes;  // [rows, columns * bits / 8]
  float* scales;   // [rows, columns / kRun]
};

struct RouteCall {
  const float* logits;  // [tokens, experts]
  int64_t tokens, experts, top;
  bool renormalized;
  const float* bias;  // [experts] for the sigmoid router, or null for a softmax
  int64_t groups, top_groups;
  int32_t* choices;  // [tokens, top]
  float* weights;
};

struct SortCall {
  const int32_t* choices;  // [rows]
  int64_t rows, live_rows, experts;
  int32_t* sorted;  // [rows]
  int32_t* counts;  // [experts]
  bool* served;     // [rows]
};

struct CombineCall {
  const float* outputs;  // [tokens, top, width]
  const float* weights;  // [tokens, top]
  const bool* served;
  int64_t tokens, top, width;
  float* sums;  // [tokens, width]
};

struct NormCall {
  const float* inputs;  // [rows, width]
  const float* update;  // scaled and added to the inputs first, or null
  const float* weight;
  const float* bias;  // or null
  int64_t rows, width;
  float epsilon, update_scale, weight_offset;
  bool centred;
  float* normed;
  float* updated;  // inputs + update, or null if there is no update
};

struct GatedNormCall {
  const float* inputs;  // [tokens, groups, size]
  const float* gates;
  const float* weight;  // [groups, size]
  int64_t tokens, groups, size;
  float epsilon;
  bool gate_first;
  float* outputs;
};

// The types of _POOL_TYPES in kernels/cpu/backend.py, in its order.
enum class PoolType : int32_t { kFloat32, kBfloat16, kE4m3, kE5m2, kInt8 };

struct AttentionCall {
  const float* queries;   // [tokens, heads, head_size]
  const float* keys;      // [tokens, kv_heads, head_size], or null if the pool has them already
  const float* values;    // shaped like the keys; null if they are, or if `latent`
  const float* rotation;  // [tokens, 2, half]: cosines, then sines
  const float* sinks;     // [heads], or null
  const int32_t* positions;
  const int32_t* horizons;    // [tokens]: the last position that each sees. In causal attention these are `positions`.
  const int32_t* starts;      // [sequences + 1]: where each sequence's tokens begin
  const int32_t* page_table;  // [sequences, table_width]
  int64_t sequences, table_width, heads, kv_heads, head_size, half, value_size;
  bool latent;     // The pool holds only keys, and a value is the last `value_size` features of its key.
  int32_t window;  // A token looks back over this many positions, including its own.
  PoolType pool_type;
  void* pool;        // [pages, kv_heads, strips_per_page, 2 or 1 if latent, head blocks, block]
  uint16_t* scales;  // [pages, kv_heads, strips_per_page, 2, kBlock] of bfloat16 for int8, or else null
  int64_t strips_per_page;
  float scale;
  float* outputs;  // [tokens, heads, value_size]
};

struct BidirectionalCall {
  const float* queries;  // [tokens, heads, head_size], as are the keys, the values and the outputs
  const float* keys;
  const float* values;
  const int32_t* starts;  // [sequences + 1]
  int64_t sequences, heads, head_size;
  float scale;
  float* outputs;
  // These are for `attend_block`, which has one sequence.
  int32_t live_keys;  // If it is not 0, the sequence has this many keys, however many queries it has.
  bool rounds;        // The products' operands may be rounded to bfloat16.
  float* log_totals;  // [tokens, heads], or null
};

// A pool of recurrent states, and the StateBatch of kernels/interface.py.
struct States {
  float* pool;  // [slots, slot_floats]
  int64_t slots, slot_floats, sequences;
  const int32_t* starts;  // [sequences + 1]
  const int32_t* reads;   // [sequences]
  const int32_t* writes;  // [tokens]
};

struct ConvolutionCall {
  struct Part {
    const float* inputs;   // [tokens, channels]
    const float* weights;  // [channels, taps]
    const float* bias;     // or null
    float* outputs;
    int64_t channels;
  };
  const Part* parts;
  int64_t part_count, taps;
  int64_t channels;  // of all the parts
  Activation activation;
  States states;
};

struct RecurrenceCall {
  const float* queries;  // [tokens, key_heads, key_size]
  const float* keys;
  const float* values;     // [tokens, heads, value_size]
  const float* steps;      // [tokens, heads]
  const float* strengths;  // [tokens, heads] for the delta rule, or null for the Mamba rule
  const float* log_decay;  // [heads]
  const float* step_bias;
  const float* skip;  // [heads] for the Mamba rule, or null
  int64_t key_heads, heads, key_size, value_size;
  States states;
  float* outputs;  // [tokens, heads, value_size]
};

// The fields of SamplingOptions in kernels/interface.py, in its order.
struct SamplingOptions {
  float temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
  int32_t top_k;
  uint32_t seed_low, seed_high, choice;
  int32_t prompt_length, bias_count, wants_logprobs, position, history_length, is_given, given_token;
};

struct SampleCall {
  const float* logits;  // [rows, vocabulary]
  const SamplingOptions* options;
  const uint32_t* allowed;  // [rows, ceil(vocabulary / 32)]
  const int32_t* bias_ids;  // [rows, bias_width]
  const float* bias_values;
  const int32_t* history;        // [pool pages, page_size]
  const int32_t* history_pages;  // [rows, pages_per_row]
  int64_t rows, vocabulary, page_size, pages_per_row, bias_width, top_count;
  bool processed_logprobs;
  int32_t* tokens;
  bool* valid;
  float* logprobs;
  int32_t* ranks;
  int32_t* top_ids;  // [rows, top_count]
  float* top_logprobs;
};

// One instruction set's build of the kernels. `threads` is the most that a kernel may use.
struct Kernels {
  void (*linear)(const LinearCall&, int threads);
  void (*quantize)(const QuantizeCall&, int threads);
  void (*norm)(const NormCall&, int threads);
  void (*attend)(const AttentionCall&, int threads);
  void (*sample)(const SampleCall&, int threads);
  void (*route)(const RouteCall&, int threads);
  void (*sort_by_expert)(const SortCall&, int threads);
  void (*combine)(const CombineCall&, int threads);
  void (*gated_norm)(const GatedNormCall&, int threads);
  void (*convolve)(const ConvolutionCall&, int threads);
  void (*recur)(const RecurrenceCall&, int threads);
  void (*attend_bidirectional)(const BidirectionalCall&, int threads);
};

extern const Kernels portable, avx2, avx512, avx512_vnni, avx512_bf16, neon_dotprod;

}  // namespace engine
