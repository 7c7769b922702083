// The one multiplication loop, shared by the linear and attention kernels.
//
// The stored operand comes in blocks of kBlock depths by kBlock columns. A lane is a column, so no sum runs across
// lanes, and each sum takes its terms in order of depth. A result is thus the same in a tile of any height.
#pragma once

#include "calls.h"
#include "vectors.h"

namespace engine {
namespace {

constexpr int kBlockArea = kBlock * kBlock;
constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kTileRows = kRegisters * 3 / 8;  // Two sums a row fill three quarters of the registers.
constexpr int kTileArea = kTileRows * kBlock;  // The inputs that meet one block: [kTileRows, kBlock].
constexpr int kUnrolledSteps = kLanes == 8 ? 8 : 1;  // AVX2's steps are so short that the loop's own work shows.

ALWAYS_INLINE void narrow(float* to, Floats x) { store(to, x); }
ALWAYS_INLINE void narrow(uint16_t* to, Floats x) { store(to, to_bfloat16(x)); }

// A format says how a block is stored. Each 32-bit word holds kDepths depths of one column, and a step multiplies
// one row of words in kParts instructions.
struct Float32 {
  using Stored = float;
  using Input = float;
  static constexpr int kDepths = 1, kParts = 1;
  static ALWAYS_INLINE Floats operand(const Stored* words, int) { return load(words); }
  static ALWAYS_INLINE Floats multiply_add(const Input* input, Floats operand, Floats sum) {
    return accumulate(sum, *input, operand);
  }
};

#ifdef __AVX512BF16__
struct Bfloat16 {
  using Stored = uint16_t;
  using Input = uint16_t;
  static constexpr int kDepths = 2, kParts = 1;
  static ALWAYS_INLINE Floats operand(const Stored* words, int) { return load(words); }
  static ALWAYS_INLINE Floats multiply_add(const Input* pair, Floats operand, Floats sum) {
    return _mm512_dpbf16_ps(sum, __m512bh(operand), __m512bh(_mm512_set1_epi32(load<int32_t>(pair))));
  }
};
#else
struct Bfloat16 : Float32 {
  using Stored = uint16_t;
  static constexpr int kDepths = 2, kParts = 2;
  static ALWAYS_INLINE Floats operand(const Stored* words, int part) {
    const Words pairs = load<Words>(afresh(words));
    return Floats(part == 0 ? pairs << 16 : pairs & 0xffff0000);
  }
};
#endif

template <class Format>
constexpr int index_in_block(int depth, int column) {
  return (depth / Format::kDepths * kBlock + column) * Format::kDepths + depth % Format::kDepths;
}

// Where a tile's inputs keep one row's depth. They are [blocks, kTileRows, kBlock].
constexpr int64_t index_in_inputs(int64_t row, int64_t depth) {
  return depth / kBlock * kTileArea + row * kBlock + depth % kBlock;
}

// Writes `count` floats as one row of a tile's inputs, with zeros up to `padded`.
template <class Input>
ALWAYS_INLINE void set_input_row(Input* inputs, int64_t row, const float* from, int64_t count, int64_t padded) {
  for (int64_t at = 0; at < padded; at += kLanes)
    narrow(inputs + index_in_inputs(row, at), load_first(from + at, count - at));
}

template <class Format, int Rows, int Vectors>
struct Tile {
  Floats sums[Rows][Vectors];

  ALWAYS_INLINE Tile() {
    UNROLLED for (int row = 0; row < Rows; ++row) {
      UNROLLED for (int v = 0; v < Vectors; ++v) sums[row][v] = Floats{};
    }
  }

  // Adds one block of depths. columns(v) points at the first word of vector v. `fetch` is called for each row of
  // words with its offset, so that prefetches are spread between the multiplications: a burst would stall them.
  template <class Columns, class Fetch>
  ALWAYS_INLINE void add(const typename Format::Input* inputs, Columns columns, Fetch fetch) {
#pragma GCC unroll kUnrolledSteps
    for (int depth = 0; depth < kBlock; depth += Format::kDepths) {
      fetch(depth * kBlock);
      step(inputs, columns, depth);
    }
  }

  // Adds one row of a block's words.
  template <class Columns>
  ALWAYS_INLINE void step(const typename Format::Input* inputs, Columns columns, int depth) {
    UNROLLED for (int part = 0; part < Format::kParts; ++part) {
      Floats operands[Vectors];
      UNROLLED for (int v = 0; v < Vectors; ++v) operands[v] = Format::operand(columns(v) + depth * kBlock, part);
      UNROLLED for (int row = 0; row < Rows; ++row) {
        UNROLLED for (int v = 0; v < Vectors; ++v) {
          sums[row][v] = Format::multiply_add(inputs + row * kBlock + depth + part, operands[v], sums[row][v]);
          pin(sums[row][v]);
        }
      }
    }
  }

  ALWAYS_INLINE void write(float* to, int64_t stride) const {
    UNROLLED for (int row = 0; row < Rows; ++row) {
      UNROLLED for (int v = 0; v < Vectors; ++v) store(to + row * stride + v * kLanes, sums[row][v]);
    }
  }
};

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls body(Constant<rows>()), so that the loop over rows is unrolled into registers.
template <int Most = kTileRows, class Body>
ALWAYS_INLINE void with_rows(int rows, Body body) {
  if constexpr (Most > 1) {
    if (rows < Most) return with_rows<Most - 1>(rows, body);
  }
  body(Constant<Most>());
}

}  // namespace
}  // namespace engine
