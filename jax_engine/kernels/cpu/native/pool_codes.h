// The codes of an 8-bit KV pool, as kernels/quantized_pool.py defines them: how they are made, and how they are read.
#pragma once

#include "narrow_floats.h"
#include "tile.h"

namespace engine {
namespace {

// The format of any 8-bit pool. Only the two products are compiled for each kind of code, which keeps the build quick.
struct PoolCodes : Float32 {
  using Stored = int8_t;
};

struct Int8PoolCodes : PoolCodes {
  static ALWAYS_INLINE Floats operand(const Stored* codes, int) {
    return to_floats(widen_signed_bytes(reinterpret_cast<const uint8_t*>(codes)));
  }
};

// A code's bits are moved to their places in a float16, whose conversion keeps subnormals. The exponent keeps its own
// bias, so an operand is the code's value divided by kUnit. E4M3's NaN reads as a number.
template <int Mantissa>
struct Fp8PoolCodes : PoolCodes {
  static constexpr int kBias = (1 << (6 - Mantissa)) - 1;
  static constexpr float kUnit = 1 << (15 - kBias), kLargest = Mantissa == 3 ? 448 : 57344;

  static ALWAYS_INLINE Floats operand(const Stored* codes, int) {
#if defined(__AVX512F__)
    const Halves extended = Halves(_mm256_cvtepi8_epi16(load<__m128i>(codes)));
#elif defined(__AVX2__)
    const Halves extended = Halves(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(codes))));
#else
    const Halves extended = Halves(SignedHalves(__builtin_convertvector(load<Bytes>(codes), Halves) << 8) >> 8);
#endif
    return widen_float16(Mantissa == 3 ? (extended << 7) & 0xbf80 : extended << 8);
  }

  // Clamps, and rounds to nearest with ties to even.
  static ALWAYS_INLINE Words encode(Floats x) {
    constexpr int kDropped = 23 - Mantissa;
    constexpr float kSmallestNormal = 1.f / (1 << (kBias - 1)), kRounder = kSmallestNormal * (1 << kDropped);
    const Floats absolute = Floats(Words(x) & 0x7fffffff), magnitude = absolute < kLargest ? absolute : splat(kLargest);
    const Words bits = Words(magnitude) - ((127 - kBias) << 23);
    const Words normal = (bits + ((1 << (kDropped - 1)) - 1) + (bits >> kDropped & 1)) >> kDropped;
    const Words subnormal = Words(magnitude + kRounder) & 0x7f;
    return (magnitude < kSmallestNormal ? subnormal : normal) | (Words(x) >> 24 & 0x80);
  }
};

using E4m3PoolCodes = Fp8PoolCodes<3>;
using E5m2PoolCodes = Fp8PoolCodes<2>;

template <class Format>
constexpr bool kHasCodes = sizeof(typename Format::Stored) == 1;

// Calls body(format), with the format whose `operand` reads this pool.
template <class Format, class Body>
ALWAYS_INLINE void with_operands(PoolType type, Body body) {
  if constexpr (!kHasCodes<Format>) {
    body(Format());
  } else if (type == PoolType::kInt8) {
    body(Int8PoolCodes());
  } else if (type == PoolType::kE4m3) {
    body(E4m3PoolCodes());
  } else {
    body(E5m2PoolCodes());
  }
}

// What an operand must be multiplied by, besides its token's scale. It is a power of two.
inline float operand_unit(PoolType type) { return type == PoolType::kE4m3 ? E4m3PoolCodes::kUnit : 1; }

// Returns 0 if all are finite, and otherwise NaN.
inline float zero_if_finite(const float* values, int64_t count) {
  Floats zeros{};
  for (int64_t at = 0; at < count; at += kLanes) zeros += load_first(values + at, count - at) * 0;
  return sum_lanes(zeros);
}

// Writes the codes of one head, padded with zeros to whole blocks. For int8, it also writes their bfloat16 scale.
inline void encode_head(PoolType type, const float* from, int64_t count, int8_t* codes, uint16_t* stored_scale) {
  const auto write = [=](auto encode) {
    for (int64_t at = 0; at < round_up(count, kBlock); at += kLanes)
      store(codes + at, low_bytes(encode(load_first(from + at, count - at))));
  };
  if (type == PoolType::kE4m3) return write([](Floats x) { return E4m3PoolCodes::encode(x); });
  if (type == PoolType::kE5m2) return write([](Floats x) { return E5m2PoolCodes::encode(x); });
  Floats peaks{};
  for (int64_t at = 0; at < count; at += kLanes)
    peaks = maximum(peaks, Floats(Words(load_first(from + at, count - at)) & 0x7fffffff));
  const Halves rounded = to_bfloat16(splat(max_lane(peaks) * (1.f / 127)));
  const float scale = widen_bfloat16(&rounded)[0], divisor = scale > 0 ? scale : 1;
  *stored_scale = rounded[0];
  write([=](Floats x) { return Words(x / divisor + 0x1.8p23f); });  // The sum's lowest bits are the nearest integer.
}

}  // namespace
}  // namespace engine
