// The ways in which integer codes are stored. Each turns a run's words into one operand of Dots::add for each step.
//
// A run is [2, kWords, kBlock] in 32-bit words, and `words` points at a column's first.
#pragma once

#include "calls.h"
#include "dots.h"

namespace engine {
namespace {

using Table = int8_t __attribute__((vector_size(4 * kLanes)));  // 16 items, repeated to fill a vector

constexpr uint32_t kEachByte = 0x01010101;
// With its top bit flipped, a byte read as signed is the code less 128.
constexpr uint32_t kByteFlip = kTakesSignedCodes ? 0x80 * kEachByte : 0;

ALWAYS_INLINE Words word_at(const char* words, int index) { return load<Words>(words + index * kCacheLine); }

// Codes narrower than a byte, in the planes of pack_codes in kernels/quantized.py.
template <int Bits>
struct PlaneCodes {
  static constexpr int kWords = Bits, kSteps = 8, kLowBits = Bits < 4 ? 2 : 4;
  static constexpr bool kStreamed = true;

  static ALWAYS_INLINE Words operand(const char* words, int step, Table) {
    const Words low = plane<kLowBits, 0>(words, step);
    if constexpr (Bits > kLowBits) return low | plane<Bits - kLowBits, kLowBits>(words, step);
    return low;
  }

 private:
  // The bits from Lowest upwards of a step's codes. The planes below take Lowest words.
  template <int Width, int Lowest>
  static ALWAYS_INLINE Words plane(const char* words, int step) {
    const Words word = word_at(words, Lowest + step * Width / 8);
    const int at = step * Width % 8;
    return (at > Lowest ? word >> (at - Lowest) : word << (Lowest - at)) & (((1 << Width) - 1) << Lowest) * kEachByte;
  }
};

// 4-bit codes that are indices into a table.
struct TableCodes : PlaneCodes<4> {
  static ALWAYS_INLINE Words operand(const char* words, int step, Table table) {
    const Words indices = PlaneCodes::operand(words, step, table);
#if defined(__AVX512F__)
    return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
#elif defined(__AVX2__)
    return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
#elif defined(__aarch64__)
    return Words(vqtbl1q_s8(table, uint8x16_t(indices)));
#else
    return look_up(table, Table(indices));
#endif
  }

 private:
  // Without a byte shuffle this is long, so there is only one copy.
  static __attribute__((noinline, unused)) Words look_up(Table table, Table indices) {
    return Words(__builtin_shuffle(table, indices));
  }
};

struct ByteCodes {
  static constexpr int kWords = 8, kSteps = 8;
  static constexpr bool kStreamed = true;
  static ALWAYS_INLINE Words operand(const char* words, int step, Table) { return word_at(words, step) ^ kByteFlip; }
};

// Codes that many tiles read in turn, so they are in the first level of cache.
template <class Codes>
struct Cached : Codes {
  static constexpr bool kStreamed = false;
};

template <class Codes>
constexpr int kRunBytes = Codes::kWords * kPanel * 4;

template <class Codes>
constexpr int offset_in_run(int column) {
  return column / kBlock * kRunBytes<Codes> / 2 + column % kBlock * 4;
}

// Rewrites `runs` runs as ByteCodes.
template <class Codes>
void expand(const char* from, int runs, const Table& stored_table, char* to) {
  const Table table = stored_table;
  for (int run = 0; run < runs; ++run, from += kRunBytes<Codes>, to += kRunBytes<ByteCodes>) {
    for (int column = 0; column < kPanel; column += kLanes) {
      const char* words = from + offset_in_run<Codes>(column);
      char* bytes = to + offset_in_run<ByteCodes>(column);
      UNROLLED for (int word = 0; word < Codes::kWords; ++word)
        prefetch(words, 2 * kRunBytes<Codes> + word * kCacheLine);
      UNROLLED for (int step = 0; step < Codes::kSteps; ++step)
        store(bytes + step * kCacheLine, Codes::operand(words, step, table) ^ kByteFlip);
    }
  }
}

}  // namespace
}  // namespace engine
