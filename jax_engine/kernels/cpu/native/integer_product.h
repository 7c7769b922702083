// A band of inputs times a panel of integer codes, which is [runs, 2, words, kBlock] in 32-bit words.
//
// The panel is taken a chunk at a time, so that the chunk stays in the first level of cache while every tile uses it.
// A few rows decode the codes in registers. For more, the chunk is expanded to bytes once.
#pragma once

#include "destination.h"
#include "integer_tile.h"
#include "scales.h"

namespace engine {
namespace {

// Whether 8-bit codes are widened to 16 bits, where whole bytes cannot be multiplied. That is slower than leaving
// headroom in the inputs, and a little more exact. GGUF's Q8_0, with its float16 scales, takes the faster way.
ALWAYS_INLINE bool widens_codes(const LinearCall& call) {
  return call.bits == 8 && call.fine.group >= kRun && (call.fine.type != ScaleType::kFloat16 || call.zeros);
}

template <class Dots>
class IntegerProduct {
  static constexpr int kChunkRuns = 16;
  static constexpr bool kWidens = sizeof(typename Dots::Input) == 2, kShortSums = !kMultipliesWholeBytes && !kWidens;

 public:
  static constexpr int kRows = kIntegerRows, kDepths = kRun;
  using InputBlock = RoundedInputs<Dots>;

  explicit IntegerProduct(const LinearCall& call) : call_(call) {
    const int reach = call.table ? reach_of(call.table) : 1 << (call.bits - 1);
    const bool is_signed = kTakesSignedCodes && !kWidens && (call.table || call.bits == 8);
    rounding_.span = call.fine.group < kRun || (kShortSums && reach > 16) ? kHalfRun : kRun;
    rounding_.bias = is_signed ? 0 : reach;
    rounding_.evens_first = call.bits < 8;
    rounding_.headroom = kShortSums && reach > 32;
    for (int at = 0; call.table && at < 4 * kLanes; ++at) table_[at] = call.table[at % 16] + rounding_.bias;
    if constexpr (kWidens) {
      streamed_rows_ = list_loops<WidenedCodes, kRun, kRows>(streamed_);
      streamed_tiles_ = INT32_MAX;
    } else {
      rounding_.span == kRun ? choose_loops<kRun>() : choose_loops<kHalfRun>();
    }
  }

  int64_t panel_bytes() const { return call_.blocks * run_bytes(); }

  ALWAYS_INLINE void set_row(InputBlock& to, int row, const float* from, int64_t expert, int64_t run) const {
    if (!call_.order) return round_run(to, row, from + run * kRun, call_.depth - run * kRun, rounding_);
    const int32_t* order = call_.order + (expert * call_.blocks + run) * kRun;
    Floats gathered[kRun / kLanes];
    UNROLLED for (int v = 0; v < kRun / kLanes; ++v) gathered[v] = gather(from, load<Ints>(order + v * kLanes));
    round_run(to, row, reinterpret_cast<const float*>(gathered), kRun, rounding_);
  }

  // The first tile is the tallest.
  void multiply(const InputBlock* inputs, const RowTile* tiles, int64_t count, int64_t panel, Lookahead& lookahead,
                const Destination& destination) const {
    alignas(kCacheLine) char expanded[kChunkRuns * kRunBytes<CachedCodes>];
    alignas(kCacheLine) float scales[kChunkRuns * 2 * kPanel], middles[kChunkRuns * 2 * kPanel];
    float* all_sums = scratch<float>(Scratch::kTask, count * kRows * kPanel);
    const bool streams = count <= streamed_tiles_ && tiles[0].rows <= streamed_rows_;
    const int stride = smaller(call_.fine.group, kRun);
    Chunk chunk{table_, nullptr, 0, call_.bits, scales, call_.zeros || call_.fine.offsets ? middles : nullptr,
                kRun / stride};
    for (int64_t run = 0; run < call_.blocks; run += kChunkRuns) {
      chunk.runs = smaller(kChunkRuns, call_.blocks - run);
      chunk.codes = static_cast<const char*>(call_.values) + panel * panel_bytes() + run * run_bytes();
      decode_scales(call_, panel, run * kRun, stride, chunk.runs * chunk.scales_per_run, scales, middles);
      if (!streams && expand_) {
        expand_(chunk.codes, chunk.runs, table_, expanded);
        chunk.codes = expanded;
      }
      const bool is_last = run + chunk.runs == call_.blocks;
      for (int64_t index = 0; index < count; ++index) {
        const RowTile tile = tiles[index];
        float* sums = all_sums + index * kRows * kPanel;
        for (int row = 0; run == 0 && row < tile.rows; ++row) {
          UNROLLED for (int at = 0; at < kPanel; at += kLanes) store(sums + row * kPanel + at, Floats{});
        }
        if (is_last) destination.expect(tile);
        (streams ? streamed_ : cached_)[tile.rows - 1](chunk, inputs + index * call_.blocks + run, lookahead, sums);
        if (is_last) destination.write(tile, sums);
      }
    }
  }

 private:
  using Loop = void (*)(const Chunk&, const InputBlock*, Lookahead&, float*);

  static int reach_of(const int8_t* table) {
    int reach = 0;
    for (int at = 0; at < 16; ++at) reach = larger(reach, larger(table[at], -table[at]));
    return reach;
  }

  // Lists the loops for tiles of 1 to Rows rows.
  template <class Codes, int Span, int Rows>
  static int list_loops(Loop* loops) {
    if constexpr (Rows > 0) {
      loops[Rows - 1] = add_chunk<Dots, Codes, Span, Rows>;
      list_loops<Codes, Span, Rows - 1>(loops);
    }
    return Rows;
  }

  // Codes are decoded in registers for up to `tiles` tiles of up to Rows rows.
  template <class Codes, int Span, int Rows>
  void use(int tiles) {
    streamed_rows_ = list_loops<Codes, Span, Rows>(streamed_);
    streamed_tiles_ = tiles;
    if constexpr (Codes::kWords < CachedCodes::kWords) expand_ = expand<Codes>;
  }

  // Each loop takes time to compile, so those that decode in registers exist only for the formats that are published.
  template <int Span>
  void choose_loops() {
    constexpr bool kWhole = Span == kRun;
    constexpr int kFew = kLanes > 4 ? 4 : 1;
    list_loops<CachedCodes, Span, kRows>(cached_);
    if (call_.table) return use<TableCodes, Span, kFew>(1);
    if (call_.bits == 2) return use<PlaneCodes<2>, Span, kWhole ? 0 : 1>(1);
    if (call_.bits == 3) return use<PlaneCodes<3>, Span, kWhole ? 0 : 1>(1);
    if (call_.bits == 4) return use<PlaneCodes<4>, Span, kWhole ? kRows : 1>(2);
    if (call_.bits == 5) return use<PlaneCodes<5>, Span, kWhole ? kFew : 0>(1);
    if (call_.bits == 6) return use<PlaneCodes<6>, Span, kWhole ? 0 : kFew>(1);
    return use<ByteCodes, Span, kWhole == kShortSums ? 0 : kRows>(1);
  }

  int64_t run_bytes() const { return call_.bits * kPanel * 4; }

  const LinearCall& call_;
  Rounding rounding_;
  Table table_{};
  Loop streamed_[kRows] = {}, cached_[kRows] = {};  // by the tile's rows, less one
  int streamed_rows_, streamed_tiles_;
  void (*expand_)(const char*, int, const Table&, char*) = nullptr;
};

}  // namespace
}  // namespace engine
