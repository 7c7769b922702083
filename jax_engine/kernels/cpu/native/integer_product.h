// A tile of inputs times a panel of 4-bit or 8-bit codes, which is [runs, 2, words, kBlock] in 32-bit words.
//
// A run is kRun depths. Each row's inputs are rounded to 8 bits under one scale a run, and a run's products are summed
// exactly, in integers. The runs are then added in order, so a row's result does not depend on its neighbours.
#pragma once

#include "dots.h"
#include "panel.h"
#include "tile.h"

namespace engine {
namespace {

template <int Bits>
class IntegerProduct {
  static constexpr int kWords = kRun * Bits / 32, kHalfBytes = kWords * kBlock * 4;
  using Dots = DotsFor<Bits>;
  using Input = typename Dots::Input;
  // Codes half as wide as the inputs take two steps a word: its even depths, and then its odd ones.
  static constexpr int kParts = 8 * sizeof(Input) / Bits, kMiddle = 1 << (Bits - 1);
  // With its top bit flipped, a byte read as signed is the code less kMiddle, so the sums need no offset.
  static constexpr bool kFlipsCodes = Bits == 8 && kTakesSignedCodes;

 public:
  static constexpr int kRows = kRegisters == 32 ? 8 : 4, kDepths = kRun;
  struct InputBlock {
    Input codes[kRows][kRun];
    float scales[kRows];
    int32_t offsets[kRows];  // -kMiddle times the row's summed inputs, which corrects for the codes' zero point
  };

  explicit IntegerProduct(const LinearCall& call)
      : call_(call), runs_per_group_(call.group / kRun), groups_(ceil_divide(call.blocks, runs_per_group_)) {}

  int64_t panel_bytes() const { return call_.blocks * 2 * kHalfBytes; }

  ALWAYS_INLINE void set_row(InputBlock& to, int row, const float* from, int64_t expert, int64_t run) const {
    if (!call_.order) return round_run(to, row, from + run * kRun, call_.depth - run * kRun);
    const int32_t* order = call_.order + (expert * call_.blocks + run) * kRun;
    Floats gathered[kRun / kLanes];
    UNROLLED for (int v = 0; v < kRun / kLanes; ++v) gathered[v] = gather(from, load<Ints>(order + v * kLanes));
    round_run(to, row, reinterpret_cast<const float*>(gathered), kRun);
  }

  template <int Rows>
  __attribute__((noinline)) void multiply(const InputBlock* inputs, int64_t panel, Lookahead& lookahead,
                                          float* results) const {
    constexpr int kVectors = vectors_for(Rows);
    const int64_t runs = call_.blocks;
    Lookahead ahead = lookahead;
    for (int first = 0; first < kPanel; first += kVectors * kLanes) {
      const char* words = static_cast<const char*>(call_.values) + panel * panel_bytes() + offset_of(first);
      int64_t group = panel * groups_ * kPanel + first, runs_left = runs_per_group_;
      Tile<Float32, Rows, kVectors> tile;
      for (int64_t run = 0; run < runs; ++run, words += 2 * kHalfBytes) {
        typename Dots::Sums dots[Rows][kVectors];
        sum_run(dots, inputs[run], words, [&](int word) { ahead.step<kVectors * kLanes>(words, word); });
        add_run(dots, *afresh(inputs + run), group, tile.sums);
        if (--runs_left == 0) group += kPanel, runs_left = runs_per_group_;
      }
      tile.write(results + first, kPanel);
    }
    lookahead = ahead;
  }

 private:
  static constexpr int offset_of(int column) { return column / kBlock * kHalfBytes + column % kBlock * 4; }

  static ALWAYS_INLINE void store_inputs(int8_t* to, Words inputs) { store(to, low_bytes(inputs)); }
  static ALWAYS_INLINE void store_inputs(int16_t* to, Words inputs) {
    const Ints lanes = lane_numbers(), evens_first = (lanes & ~3) | (lanes & 1) << 1 | (lanes & 2) >> 1;
    store(to, __builtin_convertvector(__builtin_shuffle(inputs, evens_first), Halves));
  }

  static ALWAYS_INLINE void round_run(InputBlock& block, int row, const float* from, int64_t count) {
    constexpr float kRounder = 0x1.8p23f;
    Floats values[kRun / kLanes], total{};
    Ints peaks{};  // Compared as integers, a NaN is the largest, so it reaches the scale and then the result.
    UNROLLED for (int v = 0; v < kRun / kLanes; ++v) {
      values[v] = load_first(from + v * kLanes, count - v * kLanes);
      peaks = maximum(peaks, Ints(values[v]) & 0x7fffffff);
    }
    const int32_t bits = max_lane(peaks);
    const float peak = load<float>(&bits), stretch = peak > 1e-30f ? 127 / peak : 0;
    UNROLLED for (int v = 0; v < kRun / kLanes; ++v) {
      const Floats shifted = fma(values[v], splat(stretch), splat(kRounder));
      store_inputs(block.codes[row] + v * kLanes, Words(shifted));
      total += shifted - kRounder;
    }
    if constexpr (Bits == 4) {
      UNROLLED for (int at = 0; at < kRun; at += 16) evens_before_odds(block.codes[row] + at);
    }
    block.scales[row] = peak / 127;
    block.offsets[row] = peak < kInfinity ? -kMiddle * int32_t(sum_lanes(total)) : 0;
  }

  template <int Rows, int Vectors, class Fetch>
  static ALWAYS_INLINE void sum_run(typename Dots::Sums (&dots)[Rows][Vectors], const InputBlock& block,
                                    const char* words, Fetch fetch) {
    UNROLLED for (int row = 0; row < Rows; ++row) {
      UNROLLED for (int v = 0; v < Vectors; ++v) dots[row][v] = Dots::start(kFlipsCodes ? 0 : block.offsets[row]);
    }
    UNROLLED for (int step = 0; step < kWords * kParts; ++step) {
      const int word = step / kParts, part = step % kParts;
      if (part == 0) fetch(word);
      Words codes[Vectors];
      const InputBlock* inputs = afresh(&block);
      UNROLLED for (int v = 0; v < Vectors; ++v) {
        codes[v] = load<Words>(afresh(words) + offset_of(v * kLanes) + word * kCacheLine);
        if (kParts == 2) codes[v] = Words(Fields(codes[v]) >> (Bits * part));
        if (kParts == 2 && (Bits == 4 || part == 0)) codes[v] &= Bits == 4 ? 0x0f0f0f0f : 0x00ff00ff;
        if (kFlipsCodes) codes[v] ^= 0x80808080;
      }
      UNROLLED for (int row = 0; row < Rows; ++row) {
        const Ints shared = Ints{} + load<int32_t>(inputs->codes[row] + 4 / sizeof(Input) * step);
        UNROLLED for (int v = 0; v < Vectors; ++v) pin(dots[row][v] = Dots::add(dots[row][v], codes[v], shared));
      }
    }
  }

  // `group` is the index of the first column's scale.
  template <int Rows, int Vectors>
  ALWAYS_INLINE void add_run(typename Dots::Sums (&dots)[Rows][Vectors], const InputBlock& block, int64_t group,
                             Floats (&sums)[Rows][Vectors]) const {
    Floats scales[Vectors];
    const char* stored = static_cast<const char*>(call_.scales) + group * (call_.wide_scales ? 4 : 2);
    prefetch(stored, 8 * kCacheLine);
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      scales[v] = call_.wide_scales ? load(stored + 4 * v * kLanes) : widen_bfloat16(stored + 2 * v * kLanes);
    }
    UNROLLED for (int row = 0; row < Rows; ++row) {
      UNROLLED for (int v = 0; v < Vectors; ++v) {
        const Floats exact = to_floats(Dots::finish(dots[row][v], block.offsets[row]));
        sums[row][v] = fma(exact, scales[v] * block.scales[row], sums[row][v]);
      }
    }
    if (!call_.zeros) return;
    prefetch(call_.zeros + group, 8 * kCacheLine);
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      const Ints zeros = widen_bytes(call_.zeros + group + v * kLanes);
      const Floats excess = to_floats(zeros - kMiddle) / float(kMiddle) * scales[v];
      UNROLLED for (int row = 0; row < Rows; ++row) {
        sums[row][v] = fma(excess, splat(afresh(&block)->offsets[row] * block.scales[row]), sums[row][v]);
      }
    }
  }

  const LinearCall& call_;
  const int64_t runs_per_group_, groups_;
};

}  // namespace
}  // namespace engine
