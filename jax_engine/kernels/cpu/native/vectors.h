// The thin vector layer: the compiler's own vector types, at the width of the instruction set being built.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <cstdint>
#include <cstring>

#include "threads.h"

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

// The kernels have internal linkage and use no library templates, so the linker cannot hand one instruction set's
// code to another's build.
namespace engine {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

constexpr int kCacheLine = 64;
constexpr float kInfinity = __builtin_inff();
constexpr float kNotANumber = __builtin_nanf("");

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t ceil_divide(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_divide(a, b) * b; }

// Cuts `total` into `parts` that differ by at most one, and calls body(first, count) for each.
template <class Body>
ALWAYS_INLINE void share_evenly(int64_t total, int64_t parts, Body body) {
  for (int64_t first = 0, count; parts > 0; first += count, --parts)
    body(first, count = ceil_divide(total - first, parts));
}

// Calls body(at, count) for each vector below `size`. Only the last may be short, and the others are compiled as whole.
template <class Body>
ALWAYS_INLINE __attribute__((flatten)) void for_vectors(int64_t size, Body body) {
  int64_t at = 0;
  for (; at + kLanes <= size; at += kLanes) body(at, kLanes);
  if (at < size) body(at, size - at);
}

template <class T>
T* scratch(Scratch which, int64_t count) {
  return static_cast<T*>(scratch_bytes(which, count * sizeof(T)));
}

template <class T = Floats>
ALWAYS_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
ALWAYS_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

ALWAYS_INLINE Floats splat(float x) { return x - Floats{}; }

// Reads at most `count` floats, which may be none, and fills the other lanes.
ALWAYS_INLINE Floats load_first(const float* from, int64_t count, float fill = 0) {
  if (count >= kLanes) return load(from);
#ifdef __AVX512F__
  return _mm512_mask_loadu_ps(splat(fill), (1 << larger(count, 0)) - 1, from);
#else
  float lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane < count ? from[lane] : fill;
  return load(lanes);
#endif
}

ALWAYS_INLINE void store_first(float* to, int64_t count, Floats value) {
  if (count >= kLanes) return store(to, value);
  if (count > 0) std::memcpy(to, &value, count * sizeof(float));
}

ALWAYS_INLINE Floats gather(const float* from, Ints indices) {
#if defined(__AVX512F__)
  return _mm512_i32gather_ps(__m512i(indices), from, sizeof(float));
#else
  Floats lanes{};
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = from[indices[lane]];
  return lanes;
#endif
}

ALWAYS_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

ALWAYS_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// a * b + c. The build turns contraction off, so this is the only place where the two are fused.
ALWAYS_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Keeps a value in a register at this point. Left alone, the compiler reorders a tile's sums until they spill.
template <class Vector>
ALWAYS_INLINE void pin(Vector& x) {
#ifdef __x86_64__
  asm volatile("" : "+v"(x));
#else
  asm volatile("" : "+w"(x));
#endif
}

// Hides the address from the compiler, which then loads from it again. Otherwise it would keep the loaded value in a
// register that a sum needs.
template <class T>
ALWAYS_INLINE const T* afresh(const T* address) {
  asm volatile("" : "+r"(address));
  return address;
}

// sum + a * b. It is in assembly where the compiler would add a move, or a copy of `a` to every lane.
ALWAYS_INLINE Floats accumulate(Floats sum, float a, Floats b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(splat(a)), "x"(b));
  return sum;
#elif defined(__aarch64__)
  asm("fmla %0.4s, %2.4s, %1.s[0]" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
#else
  return fma(splat(a), b, sum);
#endif
}

// A NaN in b gives NaN. A NaN in a may give either NaN or b.
template <class Vector>
ALWAYS_INLINE Vector maximum(Vector a, Vector b) {
  return a > b ? a : b;
}

#if defined(__AVX512F__)
ALWAYS_INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
#elif defined(__AVX2__)
ALWAYS_INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
#elif defined(__aarch64__)
ALWAYS_INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
#endif

ALWAYS_INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(mask));
#elif defined(__aarch64__)
  return vmaxvq_u32(Words(mask));
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

// Combines the lanes in one fixed order: the vector's quarters, then the four lanes that are left.
template <class Lane, class Vector, class Combine>
ALWAYS_INLINE Lane reduce(Vector x, Combine combine) {
  typedef Lane Four __attribute__((vector_size(16)));
  Four four = load<Four>(&x);
  UNROLLED for (int at = 16; at < 4 * kLanes; at += 16) {
    four = combine(four, load<Four>(reinterpret_cast<const char*>(&x) + at));
  }
  return combine(combine(four[0], four[1]), combine(four[2], four[3]));
}

ALWAYS_INLINE float sum_lanes(Floats x) {
  return reduce<float>(x, [](auto a, auto b) { return a + b; });
}

template <class Vector>
ALWAYS_INLINE auto max_lane(Vector x) {
  return reduce<decltype(+x[0])>(x, [](auto a, auto b) { return maximum(a, b); });
}

// Transposes a square. Each round interleaves the rows of its first half with those of its second.
ALWAYS_INLINE void transpose(Floats (&rows)[kLanes]) {
  const Ints low = (lane_numbers() >> 1) + (lane_numbers() & 1) * kLanes, high = low + kLanes / 2;
  UNROLLED for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Floats mixed[kLanes];
    UNROLLED for (int row = 0; row < kLanes; ++row)
      mixed[row] = __builtin_shuffle(rows[row / 2], rows[row / 2 + kLanes / 2], row % 2 ? high : low);
    UNROLLED for (int row = 0; row < kLanes; ++row) rows[row] = mixed[row];
  }
}

// Conversions of width. GCC builds its own out of many shuffles where one instruction would do.
ALWAYS_INLINE Floats widen_bfloat16(const void* from) {
#if defined(__AVX512F__)
  return Floats(Words(_mm512_cvtepu16_epi32(load<__m256i>(from))) << 16);
#elif defined(__AVX2__)
  return Floats(Words(_mm256_cvtepu16_epi32(load<__m128i>(from))) << 16);
#elif defined(__aarch64__)
  return Floats(vshll_n_u16(load<uint16x4_t>(from), 16));
#else
  return Floats(__builtin_convertvector(load<Halves>(from), Words) << 16);
#endif
}

ALWAYS_INLINE Ints widen_bytes(const uint8_t* from) {
#if defined(__AVX512F__)
  return Ints(_mm512_cvtepu8_epi32(load<__m128i>(from)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
#elif defined(__aarch64__)
  return Ints(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from))))));
#else
  return __builtin_convertvector(load<Bytes>(from), Ints);
#endif
}

ALWAYS_INLINE Bytes low_bytes(Words x) {
#if defined(__AVX512F__)
  return Bytes(_mm512_cvtepi32_epi8(__m512i(x)));
#elif defined(__AVX2__)
  const Words gathered = Words(_mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400)));
  return Bytes(gathered[0] | uint64_t(gathered[4]) << 32);
#elif defined(__aarch64__)
  return Bytes(Words(vqtbl1q_u8(uint8x16_t(x), uint8x16_t(Words{} + 0x0c080400)))[0]);
#else
  return __builtin_convertvector(x, Bytes);
#endif
}

// In each half of 16 bytes, moves the even bytes before the odd ones.
ALWAYS_INLINE void evens_before_odds(int8_t* bytes) {
  using Sixteen = int8_t __attribute__((vector_size(16)));
  const Sixteen x = load<Sixteen>(bytes);
  store(bytes, Sixteen{x[0], x[2], x[4], x[6], x[1], x[3], x[5], x[7],
                       x[8], x[10], x[12], x[14], x[9], x[11], x[13], x[15]});
}

// To nearest, ties to even. A NaN stays one.
ALWAYS_INLINE Halves to_bfloat16(Floats x) {
#ifdef __AVX512BF16__
  return Halves(_mm512_cvtneps_pbh(x));
#else
  const Words bits = Words(x), rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(x == x ? rounded : Words{} + 0x7fc0, Halves);
#endif
}

// Within 2 ulp. Exactly 0 below -87 and exactly 1 at 0; it saturates above 88, and a NaN stays one.
ALWAYS_INLINE Floats exp(Floats x) {
  constexpr float kRounder = 0x1.8p23f, kLog2High = 0.693359375f, kLog2Low = -2.12194440e-4f;
  x = x > 88 ? splat(88) : x;
  const Floats shifted = fma(x, splat(1.44269504f), splat(kRounder)), power = shifted - kRounder;
  const Floats rest = fma(power, splat(-kLog2Low), fma(power, splat(-kLog2High), x));
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  Floats series = splat(1.f / 5040);
  UNROLLED for (float term : kTaylor) series = fma(series, rest, splat(term));
  return x < -87 ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

// For x of at most 0, by a series of this degree. Exactly 0 below -127 and exactly 1 at 0, and a NaN stays one.
template <int Degree>
ALWAYS_INLINE Floats exp2(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // It leaves the biased exponent in the lowest bits.
  constexpr float kTaylor[] = {1, 6.93147181e-1f, 2.40226507e-1f, 5.55041087e-2f,
                               9.61812911e-3f, 1.33335581e-3f, 1.54035304e-4f, 1.52527338e-5f};
  x = maximum(splat(-127), x);
  const Floats shifted = x + kRounder, rest = x - (shifted - kRounder);
  Floats series = splat(kTaylor[Degree]);
  UNROLLED for (int term = Degree - 1; term >= 0; --term) series = fma(series, rest, splat(kTaylor[term]));
  return series * Floats(Words(shifted) << 23);
}

// For positive, normal x. Its relative error stays small near 1, which the sampler's noise relies on.
ALWAYS_INLINE Floats log(Floats x) {
  constexpr int32_t kRootHalf = 0x3f3504f3;
  const Ints power = (Ints(x) - kRootHalf) >> 23;
  const Floats mantissa = Floats(Words(x) - (Words(power) << 23));
  const Floats ratio = (mantissa - 1) / (mantissa + 1), square = ratio * ratio;
  constexpr float kAtanh[] = {2.f / 7, 2.f / 5, 2.f / 3, 2};
  Floats series = splat(2.f / 9);
  UNROLLED for (float term : kAtanh) series = fma(series, square, splat(term));
  return fma(to_floats(power), splat(0.693147181f), series * ratio);
}

enum Cache { kFirstLevel = 3, kSecondLevel = 2 };

// An address for a prefetch, which need not be valid.
ALWAYS_INLINE const void* beyond(const void* base, int64_t bytes) {
  return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes);
}

template <Cache Level = kFirstLevel>
ALWAYS_INLINE void prefetch(const void* base, int64_t bytes = 0) {
  __builtin_prefetch(beyond(base, bytes), 0, Level);
  asm volatile("");  // GCC deletes calls to a function whose only effect is a prefetch.
}

template <class T>
ALWAYS_INLINE void fetch_to_read(const T* first, int64_t count) {
  for (size_t at = 0; at < count * sizeof(T); at += kCacheLine) prefetch<kSecondLevel>(first, at);
}

// Also takes the lines from any other core that has them, which a store would otherwise wait for.
template <class T>
ALWAYS_INLINE void fetch_to_write(T* first, int64_t count) {
  for (size_t at = 0; at < count * sizeof(T); at += kCacheLine) {
    __builtin_prefetch(beyond(first, at), 1);
    asm volatile("");
  }
}

}  // namespace
}  // namespace engine
