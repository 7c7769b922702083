// Exact sums of products of bytes. In a step, each lane multiplies its own four codes by the same four inputs.
//
// Inputs are signed, and codes are unsigned unless kTakesSignedCodes. A code below 128 reads the same either way.
#pragma once

#include "vectors.h"

namespace engine {
namespace {

#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool kMultipliesWholeBytes = true;
using Dots = Ints;
#ifdef __AVX512VNNI__
constexpr bool kTakesSignedCodes = false;
ALWAYS_INLINE Dots add_dots(Dots sum, Words codes, Ints inputs) {
  return Dots(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(inputs)));
}
#else
constexpr bool kTakesSignedCodes = true;
// Spelt out, because with the intrinsic the compiler copies the inputs to every lane, though this form reads only one.
ALWAYS_INLINE Dots add_dots(Dots sum, Words codes, Ints inputs) {
  asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(codes), "w"(inputs[0]));
  return sum;
}
#endif
ALWAYS_INLINE Dots start_dots(int32_t offset) { return Dots{} + offset; }
ALWAYS_INLINE Ints finish_dots(Dots sum, int32_t) { return sum; }
#else
// Otherwise the sums are 16 bits wide. Those of a run of 4-bit codes just fit, so a byte is taken as two halves.
constexpr bool kMultipliesWholeBytes = false, kTakesSignedCodes = false;
using Dots = int16_t __attribute__((vector_size(4 * kLanes)));
ALWAYS_INLINE Dots add_dots(Dots sum, Words codes, Ints inputs) {
#if defined(__AVX512F__)
  return sum + Dots(_mm512_maddubs_epi16(__m512i(codes), __m512i(inputs)));
#elif defined(__AVX2__)
  return sum + Dots(_mm256_maddubs_epi16(__m256i(codes), __m256i(inputs)));
#elif defined(__aarch64__)
  sum = vmlal_s8(sum, vmovn_s16(Dots(codes)), vmovn_s16(Dots(inputs)));
  return vmlal_s8(sum, vshrn_n_s16(Dots(codes), 8), vshrn_n_s16(Dots(inputs), 8));
#else
  return sum + (Dots(codes) & 0xff) * (Dots(Words(inputs) << 8) >> 8) + (Dots(codes) >> 8) * (Dots(inputs) >> 8);
#endif
}
ALWAYS_INLINE Dots start_dots(int32_t) { return Dots{}; }
ALWAYS_INLINE Ints finish_dots(Dots sum, int32_t offset) {
#if defined(__AVX512F__)
  return Ints(_mm512_madd_epi16(__m512i(sum), _mm512_set1_epi16(1))) + offset;
#elif defined(__AVX2__)
  return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1))) + offset;
#elif defined(__aarch64__)
  return vpaddlq_s16(sum) + offset;
#else
  return (Ints(Words(sum) << 16) >> 16) + (Ints(sum) >> 16) + offset;
#endif
}
#endif

}  // namespace
}  // namespace engine
