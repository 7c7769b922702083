// Chooses each run's scale among some candidates, and packs its codes. kernels/xla/quantize.py is the JAX version.
//
// Each lane has a row of its own, so no step looks across lanes.
#pragma once

#include "calls.h"
#include "vectors.h"

namespace engine {
namespace {

// Adding this rounds a small float to an integer, which the sum then has in its lowest bits.
constexpr float kCodeRounder = 0x1.8p23f;

ALWAYS_INLINE Floats clamp_code(Floats x, float middle) {
  x = maximum(x, splat(-middle));
#if defined(__AVX2__) && !defined(__AVX512F__)
  return _mm256_min_ps(x, splat(middle - 1));
#else
  return x < middle - 1 ? x : splat(middle - 1);
#endif
}

ALWAYS_INLINE Floats inverse_or_zero(Floats scales) { return scales == 0 ? Floats{} : 1 / scales; }

// `starts` has the distance, in 32-bit words, from `first` to each lane's run.
ALWAYS_INLINE void read_runs(const float* first, Ints starts, bool is_bfloat16, Floats (&weights)[kRun]) {
  for (int word = 0; word < (is_bfloat16 ? kRun / 2 : kRun); ++word) {
    const Floats stored = gather(first + word, starts);
    if (is_bfloat16) {
      weights[2 * word] = Floats(Words(stored) << 16);
      weights[2 * word + 1] = Floats(Words(stored) & 0xffff0000);
    } else {
      weights[word] = stored;
    }
  }
}

// Returns scales that bfloat16 holds exactly, or NaN where a weight is not finite.
ALWAYS_INLINE Floats best_scales(const QuantizeCall& call, const Floats (&weights)[kRun], const float* importance,
                                 float middle) {
  Floats highest{}, deepest{}, broken{};
  for (const Floats x : weights) highest = maximum(highest, x), deepest = maximum(deepest, -x), broken += x - x;
  const Floats peak = highest > deepest ? highest : -deepest;
  Floats best{}, least = splat(kInfinity);
  for (int first = 0; first < call.candidates; first += kCandidatesAtOnce) {
    Floats scales[kCandidatesAtOnce], stretches[kCandidatesAtOnce], errors[kCandidatesAtOnce] = {};
    UNROLLED for (int c = 0; c < kCandidatesAtOnce; ++c) {
      const Halves rounded = to_bfloat16(-peak / call.peak_codes[first + c]);
      scales[c] = widen_bfloat16(&rounded);
      stretches[c] = inverse_or_zero(scales[c]);
    }
    for (int at = 0; at < kRun; ++at) {
      UNROLLED for (int c = 0; c < kCandidatesAtOnce; ++c) {
        const Floats codes = stretches[c] * weights[at];
        const Floats miss = codes - ((clamp_code(codes, middle) + kCodeRounder) - kCodeRounder);
        errors[c] = fma(miss * importance[at], miss, errors[c]);
      }
    }
    UNROLLED for (int c = 0; c < kCandidatesAtOnce; ++c) {
      const Floats error = errors[c] * (scales[c] * scales[c]);
      best = error < least ? scales[c] : best;
      least = error < least ? error : least;
    }
  }
  return best + broken;
}

// Writes a run's `bits` words, as pack_codes in kernels/quantized.py lays them out.
ALWAYS_INLINE void pack_run(const Floats (&weights)[kRun], Floats scales, int bits, Words (&words)[8]) {
  const float middle = 1 << (bits - 1);
  const Floats stretch = inverse_or_zero(scales);
  UNROLLED for (Words& word : words) word = Words{};
  for (int step = 0; step < 8; ++step) {
    Words codes{};
    UNROLLED for (int byte = 0; byte < 4; ++byte) {
      const int column = bits == 8 ? 4 * step + byte : step / 2 * 8 + 2 * byte + step % 2;
      codes |= (Words(clamp_code(weights[column] * stretch, middle) + (kCodeRounder + middle)) & 0xff) << 8 * byte;
    }
    if (bits == 8) {
      words[step] = codes;
      continue;
    }
    const int high_bits = bits - 4;
    words[step / 2] |= (codes & 0x0f0f0f0f) << step % 2 * 4;
    words[4 + step * high_bits / 8] |= (codes >> 4 & 0x0f0f0f0f) << step * high_bits % 8;
  }
}

void quantize(const QuantizeCall& call, int threads) {
  const int64_t runs = call.columns / kRun;
  const int run_words = call.is_bfloat16 ? kRun / 2 : kRun;
  parallel_for(threads, ceil_divide(call.rows, kLanes), [&](int64_t task) {
    const int64_t first_row = task * kLanes;
    const int rows = smaller(kLanes, call.rows - first_row);
    const Ints starts = (lane_numbers() < rows ? lane_numbers() : Ints{}) * int32_t(runs * run_words);
    for (int64_t run = 0; run < runs; ++run) {
      const float* first = static_cast<const float*>(call.weights) + (first_row * runs + run) * run_words;
      // The next task's rows follow these in memory.
      fetch_to_read(static_cast<const float*>(beyond(first, (runs * kLanes + run * (kLanes - 1)) * run_words * 4)),
                    kLanes * run_words);
      Floats weights[kRun];
      read_runs(first, starts, call.is_bfloat16, weights);
      const Floats scales = best_scales(call, weights, call.importance + run * kRun, 1 << (call.bits - 1));
      Words words[8];
      pack_run(weights, scales, call.bits, words);
      for (int lane = 0; lane < rows; ++lane) {
        const int64_t index = (first_row + lane) * runs + run;
        call.scales[index] = scales[lane];
        for (int word = 0; word < call.bits; ++word) store(call.codes + (index * call.bits + word) * 4, words[word][lane]);
      }
    }
  });
}

}  // namespace
}  // namespace engine
