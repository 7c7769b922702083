// Rounds a run of one row's inputs to 8 bits, for the integer product.
//
// Where Dots has 16-bit sums, each takes a part's first two inputs of every word, or its last two. It ends as their
// products with codes that are centred on zero. That fits for 16 inputs and codes up to 16, or for 8 and codes up to
// 32. Larger codes need headroom in the inputs. To win back the precision that this costs, the 8 inputs of each sum
// then have their own scale. It is a whole multiple of the run's, so widening the sum applies it for free.
#pragma once

#include "calls.h"
#include "dots.h"

namespace engine {
namespace {

constexpr int kIntegerRows = kRegisters == 32 ? 8 : 4, kHalfRun = kRun / 2;
constexpr int32_t kUnitMultipliers = 0x10001;
constexpr float kMostMultiplier = 1024, kWholeRounder = 0x1.8p23f;

struct RoundedInputs {
  int8_t codes[kIntegerRows][kRun];
  float scales[kIntegerRows];
  int32_t starts[2][kIntegerRows];  // by part: what the sums start from, which takes Rounding::bias off the codes
  float totals[2][kIntegerRows];    // by span: the sum of the rounded inputs
  int32_t multipliers[kMultipliesWholeBytes ? 0 : 2][kIntegerRows];  // by part, for 16-bit sums
};

// What a matrix's codes ask of the inputs.
struct Rounding {
  int spans, parts;  // in a run, as for Cut
  int bias;          // An operand exceeds the centred code by this much.
  bool evens_first;  // as PlaneCodes has its depths
  bool headroom;
};

// These hold a value for each of a run's sums: the first and last of its first half, and then those of its second.
using FourFloats = float __attribute__((vector_size(16)));
using FourInts = int32_t __attribute__((vector_size(16)));

// Compared as integers, a NaN is the largest, so it reaches the scale and then the result.
template <class Bits, class Vector>
ALWAYS_INLINE Bits magnitude(Vector x) {
  return Bits(x) & 0x7fffffff;
}

// Combines each two neighbouring lanes of `a`, and then those of `b`.
template <class Four, class Combine>
ALWAYS_INLINE Four pairwise(Four a, Four b, Combine combine) {
  return combine(__builtin_shuffle(a, b, FourInts{0, 2, 4, 6}), __builtin_shuffle(a, b, FourInts{1, 3, 5, 7}));
}

// For each sum, the least value that may become 127 if codes are whole bytes. Two neighbours must add up to at most
// 128, or their products would saturate, and the magnitudes of all 8 to at most 255. Rounding adds up to 1/2 each.
ALWAYS_INLINE FourInts peaks_with_headroom(const float* run, bool evens_first) {
  FourFloats sizes[2] = {};
  FourInts peaks[2] = {};
  UNROLLED for (int at = 0; at < kRun; at += 8) {
    const FourFloats a = load<FourFloats>(run + at), b = load<FourFloats>(run + at + 4);
    const FourFloats words[] = {evens_first ? __builtin_shuffle(a, b, FourInts{0, 2, 4, 6}) : a,
                                evens_first ? __builtin_shuffle(a, b, FourInts{1, 3, 5, 7}) : b};
    UNROLLED for (FourFloats word : words) {
      const FourInts pairs = magnitude<FourInts>(word + __builtin_shuffle(word, FourInts{1, 0, 3, 2}));
      peaks[at / kHalfRun] = maximum(peaks[at / kHalfRun], maximum(pairs, magnitude<FourInts>(word)));
      sizes[at / kHalfRun] += FourFloats(magnitude<FourInts>(word));
    }
  }
  const FourFloats totals = pairwise(sizes[0], sizes[1], [](auto a, auto b) { return a + b; });
  return maximum(pairwise(peaks[0], peaks[1], [](auto a, auto b) { return maximum(a, b); }),
                 magnitude<FourInts>(totals * (127.f / 251)));
}

// Of 16 inputs, adds up the first two of each word, and the last two.
ALWAYS_INLINE void sum_by_place(const int8_t* inputs, int32_t& first, int32_t& last) {
  using Signed = int16_t __attribute__((vector_size(16)));
  using Unsigned = uint16_t __attribute__((vector_size(16)));
  Signed sums = (Signed(load<Unsigned>(inputs) << 8) >> 8) + (load<Signed>(inputs) >> 8);
  sums += Signed(__builtin_shuffle(FourInts(sums), FourInts{2, 3, 0, 1}));
  sums += Signed(__builtin_shuffle(FourInts(sums), FourInts{1, 0, 3, 2}));
  first = sums[0];
  last = sums[1];
}

// How a run is rounded: an input is about its code, times its sum's multiplier, times the scale.
struct RunScale {
  float scale;
  FourInts multipliers;
  Floats stretches[kRun / kLanes];  // what turns each input into its code
};

ALWAYS_INLINE float stretch_for(float peak) { return peak > 1e-30f ? 127 / peak : 0; }

ALWAYS_INLINE RunScale one_scale(const Floats (&values)[kRun / kLanes]) {
  Ints peaks{};
  UNROLLED for (Floats value : values) peaks = maximum(peaks, magnitude<Ints>(value));
  const int32_t bits = max_lane(peaks);
  const float peak = load<float>(&bits);
  RunScale result{peak / 127, FourInts{} + 1};
  UNROLLED for (Floats& stretch : result.stretches) stretch = splat(stretch_for(peak));
  return result;
}

ALWAYS_INLINE RunScale scale_for_each_sum(const Floats (&values)[kRun / kLanes], bool evens_first) {
  const FourInts peaks = peaks_with_headroom(reinterpret_cast<const float*>(values), evens_first);
  const int32_t bits = maximum(maximum(peaks[0], peaks[1]), maximum(peaks[2], peaks[3]));
  const float peak = load<float>(&bits);
  const FourFloats least = FourFloats(peaks) / peak * kMostMultiplier, one = FourFloats{} + 1;
  const FourFloats nearest = maximum(least + kWholeRounder - kWholeRounder, one);  // A NaN gives one.
  const FourFloats multipliers = nearest < least ? nearest + one : nearest;
  const FourFloats stretches = kMostMultiplier / multipliers * stretch_for(peak);
  RunScale result{peak / 127 / kMostMultiplier, __builtin_convertvector(multipliers, FourInts)};
  UNROLLED for (int v = 0; v < kRun / kLanes; ++v) {
    const Ints is_last = (v * kLanes + lane_numbers()) & (evens_first ? 4 : 2);
    const int first = v * kLanes / kHalfRun * 2;
    result.stretches[v] = is_last ? splat(stretches[first + 1]) : splat(stretches[first]);
  }
  return result;
}

template <bool Headroom>
ALWAYS_INLINE void round_run(RoundedInputs& block, int row, const float* from, int64_t count, Rounding rounding) {
  Floats values[kRun / kLanes];
  UNROLLED for (int v = 0; v < kRun / kLanes; ++v) values[v] = load_first(from + v * kLanes, count - v * kLanes);
  const RunScale run = Headroom ? scale_for_each_sum(values, rounding.evens_first) : one_scale(values);
  int8_t bytes[kRun];
  UNROLLED for (int v = 0; v < kRun / kLanes; ++v)
    store(bytes + v * kLanes, low_bytes(Words(fma(values[v], run.stretches[v], splat(kWholeRounder)))));
  int32_t first[2], last[2], totals[2];
  UNROLLED for (int half = 0; half < 2; ++half) {
    int8_t* own = bytes + half * kHalfRun;
    if (rounding.evens_first) evens_before_odds(own);
    std::memcpy(block.codes[row] + half * kHalfRun, own, kHalfRun);
    sum_by_place(own, first[half], last[half]);
    const int32_t of_first = run.multipliers[2 * half], of_last = run.multipliers[2 * half + 1];
    totals[half] = first[half] * of_first + last[half] * of_last;
    if constexpr (!kMultipliesWholeBytes) block.multipliers[half][row] = of_first | of_last << 16;
  }
  block.scales[row] = run.scale;
  block.totals[0][row] = (totals[0] + (rounding.spans == 1 ? totals[1] : 0)) * run.scale;
  block.totals[1][row] = totals[1] * run.scale;
  if (rounding.parts == 1) first[0] += first[1], last[0] += last[1];
  UNROLLED for (int part = 0; part < 2; ++part)
    block.starts[part][row] = Dots::start(-rounding.bias * first[part], -rounding.bias * last[part]);
}

ALWAYS_INLINE void round_run(RoundedInputs& block, int row, const float* from, int64_t count, Rounding rounding) {
  if (!kMultipliesWholeBytes && rounding.headroom) return round_run<true>(block, row, from, count, rounding);
  round_run<false>(block, row, from, count, rounding);
}

}  // namespace
}  // namespace engine
