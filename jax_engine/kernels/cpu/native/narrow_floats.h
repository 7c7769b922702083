// Exact conversions to float32 from float16 and from the 8-bit types.
#pragma once

#include "vectors.h"

namespace engine {
namespace {

using SignedHalves = int16_t __attribute__((vector_size(2 * kLanes)));

// As many float16 as a register holds, up to a row of a block.
constexpr int kHalfLanes = smaller(2 * kLanes, 16);
using Float16s = uint16_t __attribute__((vector_size(2 * kHalfLanes)));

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

// On Zen 3 this is twice as fast as from a register, so it pays to store values that have just been computed.
ALWAYS_INLINE Floats widen_float16(const void* from) { return widen_float16(load<Halves>(from)); }

ALWAYS_INLINE Ints widen_signed_bytes(const uint8_t* from) {
#if defined(__AVX512F__)
  return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
#else
  return Ints(Words(widen_bytes(from)) << 24) >> 24;
#endif
}

// The bits of a float8_e4m3fn, moved into a float16, are its value divided by this, even if it is subnormal. The code
// for NaN would become a number, so loading refuses it.
constexpr float kE4m3Factor = 256;

// Moves the float8_e4m3fn in each high byte.
ALWAYS_INLINE Float16s high_e4m3_as_float16(Float16s x) {
  using Signed = int16_t __attribute__((vector_size(sizeof x)));
  return Float16s(Signed(x) >> 1) & 0xbf80;
}

// Moves kHalfLanes of them from consecutive bytes.
ALWAYS_INLINE Float16s e4m3_as_float16(const uint8_t* from) {
#if defined(__AVX2__)
  const Float16s codes = Float16s(_mm256_cvtepi8_epi16(load<__m128i>(from)));
#else
  using Codes = int8_t __attribute__((vector_size(kHalfLanes)));
  const Float16s codes = __builtin_convertvector(load<Codes>(from), Float16s);
#endif
  return codes << 7 & 0xbf80;
}

// The smallest, 2^-127, is subnormal and so becomes zero.
ALWAYS_INLINE Floats widen_e8m0(const uint8_t* from) {
  const Floats power = Floats(widen_bytes(from) << 23);
  return fma(power, Floats{}, power);  // The code for NaN has become infinity, and zero times that is NaN.
}

}  // namespace
}  // namespace engine
