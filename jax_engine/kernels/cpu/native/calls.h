// What each kernel takes, as plain pointers and sizes. ffi.cpp fills these in; kernels.cpp acts on them.
#pragma once

#include <cstdint>

namespace engine {

// Weights and the KV pool are stored in square blocks of this side. See tile.h.
constexpr int kBlock = 16;
// A panel is two blocks side by side, over the whole depth of a matrix.
constexpr int kPanel = 2 * kBlock;
// Quantised weights come in runs of this many depths, which share a scale.
constexpr int kRun = 32;
constexpr int kMaxOutputs = 3;

enum class Activation : int32_t { kNone, kSilu, kGelu };

struct LinearCall {
  const float* inputs;  // [rows / repeats, depth]
  int64_t depth, repeats;
  const int32_t* counts;       // [experts]: how many rows each has
  const int32_t* assignments;  // The rows, sorted by expert; or null if they are in that order already.
  int64_t experts, panels, blocks;
  int bits;               // of a weight: 32 and 16 are floats, 8 and 4 are codes
  const void* values;     // [experts, panels, blocks, 2, words, kBlock]
  const void* scales;     // for codes: [experts, panels, groups, kPanel]
  bool wide_scales;       // float32, not bfloat16
  const uint8_t* zeros;   // shaped like the scales, or null if each is the middle code
  const int32_t* order;   // [experts, columns]: the input that each depth multiplies, or null
  int64_t group;          // the depths under one scale
  const float* bias;      // [experts, panels, kPanel], or null
  Activation activation;
  bool gated;  // A panel's first block is the gate of its second, so it yields kBlock columns.
  struct Output {
    float* data;  // [rows, width]
    int64_t width;
  } outputs[kMaxOutputs];
};

constexpr int kCandidates = 16;

struct QuantizeCall {
  const float* weights;  // [rows, columns], where the columns are whole runs
  const float* reaches;  // [kCandidates]
  int64_t rows, columns;
  int bits;
  uint8_t* codes;  // [rows, columns * bits / 8]
  float* scales;   // [rows, columns / kRun]
};

struct RouteCall {
  const float* logits;  // [tokens, experts]
  int64_t tokens, experts, top;
  bool renormalized;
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
  float* updated;  // inputs + update; null with it
};

struct AttentionCall {
  const float* queries;   // [tokens, heads, head_size]
  const float* keys;      // [tokens, kv_heads, head_size]
  const float* values;    // [tokens, kv_heads, head_size]
  const float* rotation;  // [tokens, 2, head_size / 2]: cosines, then sines
  const int32_t* positions;
  const int32_t* starts;      // [sequences + 1]: where each sequence's tokens begin
  const int32_t* page_table;  // [sequences, table_width]
  int64_t sequences, table_width, heads, kv_heads, head_size;
  int32_t window;  // A token sees this many positions, its own included.
  bool bfloat16;
  void* pool;  // [pages, kv_heads, strips_per_page, 2, head blocks, block]
  int64_t strips_per_page;
  float scale;
  float* outputs;  // [tokens, heads, head_size]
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

// One instruction set's build of the kernels. Each takes the most threads that it may use.
struct Kernels {
  void (*linear)(const LinearCall&, int threads);
  void (*quantize)(const QuantizeCall&, int threads);
  void (*norm)(const NormCall&, int threads);
  void (*attend)(const AttentionCall&, int threads);
  void (*sample)(const SampleCall&, int threads);
  void (*route)(const RouteCall&, int threads);
  void (*sort_by_expert)(const SortCall&, int threads);
  void (*combine)(const CombineCall&, int threads);
};

extern const Kernels portable, avx2, avx512, avx512_vnni, avx512_bf16, neon_dotprod;

}  // namespace engine
