// Rounds a run of one row's inputs to 8 bits, for the integer product.
//
// Where ByteDots has 16-bit sums, each takes a part's first two inputs of every word, or its last two. It ends as their
// products with codes that are centred on zero. That fits for 16 inputs and codes up to 16, or for 8 and codes up to
// 32. Larger codes need a little headroom in the inputs.
#pragma once

#include "calls.h"
#include "dots.h"

namespace engine {
namespace {

constexpr int kIntegerRows = kRegisters == 32 ? 8 : 4, kHalfRun = kRun / 2;

template <class Dots>
struct RoundedInputs {
  typename Dots::Input codes[kIntegerRows][kRun];
  float scales[kIntegerRows];
  int32_t starts[2][kIntegerRows];  // by part: what the sums start from, which takes Rounding::bias off the codes
  float totals[2][kIntegerRows];    // by span: the sum of the rounded inputs
};

// What a matrix's codes ask of the inputs.
struct Rounding {
  int spans, parts;  // in a run, as for Cut
  int bias;          // An operand exceeds the centred code by this much.
  bool evens_first;  // as PlaneCodes has its depths
  bool headroom;
};

using FourFloats = float __attribute__((vector_size(16)));
using FourInts = int32_t __attribute__((vector_size(16)));

// The least value that may become 127 if codes are whole bytes. Two neighbours must then add up to at most 128, or
// their products would saturate, and the magnitudes of a sum's 8 inputs to at most 255. Rounding adds up to 1/2 each.
ALWAYS_INLINE int32_t peak_with_headroom(const float* run, bool evens_first) {
  const auto magnitude = [](FourFloats x) { return FourFloats(FourInts(x) & 0x7fffffff); };
  const auto pairs = [](FourFloats a, FourFloats b) {
    return __builtin_shuffle(a, b, FourInts{0, 2, 4, 6}) + __builtin_shuffle(a, b, FourInts{1, 3, 5, 7});
  };
  FourFloats sizes[2] = {};
  FourInts peaks{};
  UNROLLED for (int at = 0; at < kRun; at += 8) {
    const FourFloats a = load<FourFloats>(run + at), b = load<FourFloats>(run + at + 4);
    const FourFloats first = evens_first ? __builtin_shuffle(a, b, FourInts{0, 2, 4, 6}) : a;
    const FourFloats second = evens_first ? __builtin_shuffle(a, b, FourInts{1, 3, 5, 7}) : b;
    peaks = maximum(peaks, FourInts(magnitude(pairs(first, second))));
    sizes[at / kHalfRun] += magnitude(first) + magnitude(second);
  }
  peaks = maximum(peaks, FourInts(magnitude(pairs(sizes[0], sizes[1]) * (127.f / 251))));
  return maximum(maximum(peaks[0], peaks[1]), maximum(peaks[2], peaks[3]));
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

template <class Dots>
ALWAYS_INLINE void round_run(RoundedInputs<Dots>& block, int row, const float* from, int64_t count, Rounding rounding) {
  constexpr float kRounder = 0x1.8p23f;
  Floats values[kRun / kLanes];
  Ints peaks{};  // Compared as integers, a NaN is the largest, so it reaches the scale and then the result.
  UNROLLED for (int v = 0; v < kRun / kLanes; ++v) {
    values[v] = load_first(from + v * kLanes, count - v * kLanes);
    peaks = maximum(peaks, Ints(values[v]) & 0x7fffffff);
  }
  int32_t bits = max_lane(peaks);
  if (rounding.headroom)
    bits = maximum(bits, peak_with_headroom(reinterpret_cast<const float*>(values), rounding.evens_first));
  const float peak = load<float>(&bits), stretch = peak > 1e-30f ? 127 / peak : 0, scale = peak / 127;
  int8_t bytes[kRun];
  UNROLLED for (int v = 0; v < kRun / kLanes; ++v) {
    const Words shifted = Words(fma(values[v], splat(stretch), splat(kRounder)));
    store(bytes + v * kLanes, low_bytes(shifted));
    if constexpr (sizeof(typename Dots::Input) == 2) {  // in the order of WidenedCodes
      const Ints lanes = lane_numbers(), order = (lanes & ~3) | (lanes & 1) << 1 | (lanes & 2) >> 1;
      store(block.codes[row] + v * kLanes, __builtin_convertvector(__builtin_shuffle(shifted, order), Halves));
    }
  }
  int32_t first[2], last[2];
  UNROLLED for (int half = 0; half < 2; ++half) {
    int8_t* own = bytes + half * kHalfRun;
    if (rounding.evens_first) evens_before_odds(own);
    if constexpr (sizeof(typename Dots::Input) == 1) std::memcpy(block.codes[row] + half * kHalfRun, own, kHalfRun);
    sum_by_place(own, first[half], last[half]);
  }
  block.scales[row] = scale;
  const int32_t second_total = first[1] + last[1];
  block.totals[0][row] = (first[0] + last[0] + (rounding.spans == 1 ? second_total : 0)) * scale;
  block.totals[1][row] = second_total * scale;
  if (rounding.parts == 1) first[0] += first[1], last[0] += last[1];
  UNROLLED for (int part = 0; part < 2; ++part)
    block.starts[part][row] = Dots::start(-rounding.bias * first[part], -rounding.bias * last[part]);
}

}  // namespace
}  // namespace engine
