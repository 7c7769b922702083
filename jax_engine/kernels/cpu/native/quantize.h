// Chooses each run's scale among kCandidates, with one candidate a lane. kernels/xla/quantize.py is the JAX version.
#pragma once

#include "calls.h"
#include "vectors.h"

namespace engine {
namespace {

ALWAYS_INLINE Floats nearest_code(Floats x, float middle) {
  constexpr float kRounder = 0x1.8p23f;
  x = maximum(x, splat(-middle));
  return ((x < middle - 1 ? x : splat(middle - 1)) + kRounder) - kRounder;
}

// Returns a scale that bfloat16 holds exactly, or NaN if a weight is not finite.
ALWAYS_INLINE float best_scale(const QuantizeCall& call, const float* weights, float middle) {
  Floats highest{}, deepest{}, broken{};
  UNROLLED for (int at = 0; at < kRun; at += kLanes) {
    const Floats x = load(weights + at);
    highest = maximum(highest, x), deepest = maximum(deepest, -x), broken += x - x;
  }
  const float high = max_lane(highest), deep = max_lane(deepest), peak = high > deep ? high : -deep;
  float best = 0, least = kInfinity;
  for (int first = 0; first < kCandidates; first += kLanes) {
    const Halves rounded = to_bfloat16(-peak / load(call.peak_codes + first));
    const Floats scales = widen_bfloat16(&rounded), stretch = scales == 0 ? Floats{} : 1 / scales;
    Floats errors{};
    for (int at = 0; at < kRun; ++at) {
      const Floats codes = stretch * weights[at], miss = codes - nearest_code(codes, middle);
      errors = fma(miss, miss, errors);
    }
    errors *= scales * scales;
    for (int lane = 0; lane < kLanes; ++lane) {
      best = errors[lane] < least ? scales[lane] : best;
      least = errors[lane] < least ? errors[lane] : least;
    }
  }
  return best + sum_lanes(broken);
}

void quantize(const QuantizeCall& call, int threads) {
  const int64_t runs = call.columns / kRun;
  const float middle = 1 << (call.bits - 1);
  parallel_for(threads, call.rows, [&](int64_t row) {
    for (int64_t run = row * runs; run < (row + 1) * runs; ++run) {
      const float* weights = call.weights + run * kRun;
      const float scale = call.scales[run] = best_scale(call, weights, middle);
      uint8_t codes[kRun];
      UNROLLED for (int at = 0; at < kRun; at += kLanes) {
        const Floats code = nearest_code(load(weights + at) * (scale == 0 ? 0 : 1 / scale), middle) + middle;
        store(codes + at, low_bytes(Words(__builtin_convertvector(code, Ints))));
      }
      uint8_t* to = call.codes + run * kRun * call.bits / 8;
      if (call.bits == 8) std::memcpy(to, codes, kRun);
      for (int at = 0; call.bits == 4 && at < kRun / 2; ++at) to[at] = codes[2 * at] | codes[2 * at + 1] << 4;
    }
  });
}

}  // namespace
}  // namespace engine
