// Exact conversions to float32 from the types that are narrower than bfloat16's range or width.
#pragma once

#include "vectors.h"

namespace engine {
namespace {

using SignedHalves = int16_t __attribute__((vector_size(2 * kLanes)));

// Subnormals are kept, although the kernels' threads flush those of float32.
ALWAYS_INLINE Floats widen_float16(Halves x) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(__m256i(x));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(x));
#elif defined(__aarch64__)
  return vcvt_f32_f16(float16x4_t(x));
#else
  const Ints bits = __builtin_convertvector(x, Ints), size = bits & 0x7fff;
  const Ints normal = (size << 13) + (size < 0x7c00 ? Ints{} + (112 << 23) : Ints{} + (224 << 23));
  return Floats(Words(size < 0x400 ? Ints(to_floats(size) * 0x1p-24f) : normal) | Words(bits ^ size) << 16);
#endif
}

ALWAYS_INLINE Ints widen_signed_bytes(const uint8_t* from) {
#if defined(__AVX512F__)
  return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
#else
  return Ints(Words(widen_bytes(from)) << 24) >> 24;
#endif
}

// The bits of a float8_e4m3fn, moved into a float16, are its value divided by this, even if it is subnormal.
constexpr float kE4m3Factor = 256;

// The float8_e4m3fn in each high byte, divided by kE4m3Factor. The code for NaN is read as 480.
ALWAYS_INLINE Floats widen_high_e4m3(Halves x) { return widen_float16(Halves(SignedHalves(x) >> 1) & 0xbf80); }

ALWAYS_INLINE Floats widen_e4m3(const uint8_t* from) {
#if defined(__AVX512F__)
  const Halves codes = Halves(_mm256_cvtepu8_epi16(load<__m128i>(from)));
#elif defined(__AVX2__)
  const Halves codes = Halves(_mm_cvtepu8_epi16(_mm_cvtsi64_si128(load<int64_t>(from))));
#else
  const Halves codes = __builtin_convertvector(load<Bytes>(from), Halves);
#endif
  // Adding one carries into the sign's place only for NaN, and then that bit completes the exponent of a float16 NaN.
  return widen_float16((codes + (codes & 0x80) + (((codes & 0x7f) + 1) & 0x80)) << 7) * kE4m3Factor;
}

// The smallest, 2^-127, is subnormal and so becomes zero.
ALWAYS_INLINE Floats widen_e8m0(const uint8_t* from) {
  const Floats power = Floats(widen_bytes(from) << 23);
  return fma(power, Floats{}, power);  // The code for NaN has become infinity, and zero times that is NaN.
}

}  // namespace
}  // namespace engine
