// Exact sums of products of small integers. In a step, each lane multiplies its own codes by the same word of inputs.
//
// Inputs are signed, and codes are unsigned unless kTakesSignedCodes. A code below 128 reads the same either way.
#pragma once

#include <type_traits>

#include "vectors.h"

namespace engine {
namespace {

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Fields = uint16_t __attribute__((vector_size(4 * kLanes)));

#ifdef __aarch64__
constexpr bool kTakesSignedCodes = true;
#else
constexpr bool kTakesSignedCodes = false;
#endif

// Each lane multiplies two pairs of 16-bit numbers, and adds the products.
ALWAYS_INLINE Ints multiply_pairs(Ints a, Ints b) {
#if defined(__AVX512F__)
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__x86_64__)
  return Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#elif defined(__aarch64__)
  const int16x8_t left = int16x8_t(a), right = int16x8_t(b);
  return vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
#else
  return (Ints(Words(a) << 16) >> 16) * (Ints(Words(b) << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}

#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool kMultipliesWholeBytes = true;

struct Dots {
  using Sums = Ints;
  // What the sums start from, given what the first two inputs of each word should add, and what the last two should.
  static ALWAYS_INLINE int32_t start(int32_t first, int32_t last) { return first + last; }
  static ALWAYS_INLINE Sums add(Sums sums, Words codes, Ints inputs) {
#ifdef __AVX512VNNI__
    return Sums(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(inputs)));
#else
    // In assembly, because with the intrinsic the compiler copies the inputs to every lane, though only one is read.
    asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(codes), "w"(inputs[0]));
    return sums;
#endif
  }
  static ALWAYS_INLINE Ints finish(Sums sums, int32_t) { return sums; }
};
#else
constexpr bool kMultipliesWholeBytes = false;

// A lane has two sums of 16 bits. They may wrap on the way, so long as the final values fit. See input_block.h.
struct Dots {
  using Sums = Fields;
  static ALWAYS_INLINE int32_t start(int32_t first, int32_t last) { return uint16_t(first) | uint32_t(last) << 16; }
  static ALWAYS_INLINE Sums add(Sums sums, Words codes, Ints inputs) {
#if defined(__AVX512F__)
    return sums + Sums(_mm512_maddubs_epi16(__m512i(codes), __m512i(inputs)));
#elif defined(__AVX2__)
    // In assembly, because the compiler would add into the product's register, and then move the result back.
    asm("vpaddw %1, %0, %0" : "+x"(sums) : "x"(_mm256_maddubs_epi16(__m256i(codes), __m256i(inputs))));
    return sums;
#elif defined(__aarch64__)
    const Shorts evens = vmlal_s8(Shorts(sums), vmovn_s16(Shorts(codes)), vmovn_s16(Shorts(inputs)));
    return Sums(vmlal_s8(evens, vshrn_n_s16(Shorts(codes), 8), vshrn_n_s16(Shorts(inputs), 8)));
#else
    const Sums evens = Sums(Shorts(Sums(inputs) << 8) >> 8), odds = Sums(Shorts(inputs) >> 8);
    return sums + (Sums(codes) & 0xff) * evens + (Sums(codes) >> 8) * odds;
#endif
  }
  // Adds a lane's two sums, each times its own 16-bit multiplier.
  static ALWAYS_INLINE Ints finish(Sums sums, int32_t multipliers) {
    return multiply_pairs(Ints(sums), Ints{} + multipliers);
  }
};
#endif

}  // namespace
}  // namespace engine
