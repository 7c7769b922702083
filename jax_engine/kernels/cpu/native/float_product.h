// A tile of inputs times a panel of float32, bfloat16 or FP8 weights, which is [depth blocks, 2, block].
#pragma once

#include <type_traits>

#include "destination.h"
#include "panel.h"
#include "scales.h"
#include "tile.h"

namespace engine {
namespace {

// A 16-bit word holds two depths of one column. An operand is the weight divided by kE4m3Factor.
struct Float8 : Float32 {
  using Stored = uint8_t;
  static constexpr int kDepths = 2, kParts = 2;
  static ALWAYS_INLINE Floats operand(const Stored* words, int part) {
    const Halves pairs = load<Halves>(afresh(words));
    return widen_high_e4m3(part == 0 ? pairs << 8 : pairs);
  }
};

template <class Format>
class FloatProduct {
  using Stored = typename Format::Stored;
  static constexpr bool kScaled = std::is_same_v<Format, Float8>;

 public:
  static constexpr int kRows = kTileRows, kDepths = kBlock;
  struct InputBlock {
    typename Format::Input values[kTileArea];
  };

  explicit FloatProduct(const LinearCall& call) : call_(call) {}

  int64_t panel_bytes() const { return call_.blocks * 2 * kBlockArea * sizeof(Stored); }

  ALWAYS_INLINE void set_row(InputBlock& to, int row, const float* from, int64_t expert, int64_t block) const {
    if (!kScaled || !call_.order)
      return set_input_row(to.values, row, from + block * kBlock, call_.depth - block * kBlock, kBlock);
    const int32_t* order = call_.order + (expert * call_.blocks + block) * kBlock;
    for (int at = 0; at < kBlock; at += kLanes)
      narrow(to.values + index_in_inputs(row, at), gather(from, load<Ints>(order + at)));
  }

  ALWAYS_INLINE void multiply(const InputBlock* inputs, const RowTile* tiles, int64_t count, int64_t panel,
                              Lookahead& lookahead, const Destination& destination) const {
    for (int64_t index = 0; index < count; ++index) {
      alignas(kCacheLine) float sums[kRows * kPanel];
      destination.expect(tiles[index]);
      with_rows<kRows>(tiles[index].rows, [&](auto rows) {
        multiply_tile<rows.value>(inputs + index * call_.blocks, panel, lookahead, sums);
      });
      destination.write(tiles[index], sums);
    }
  }

 private:
  // Each group is summed alone and then scaled. Weights without scales are a single group.
  template <int Rows>
  __attribute__((noinline)) void multiply_tile(const InputBlock* inputs, int64_t panel, Lookahead& lookahead,
                                               float* sums) const {
    constexpr int kVectors = vectors_for(Rows), kLineDepths = kCacheLine / kBlock / sizeof(Stored);
    const int64_t blocks = call_.blocks, group = kScaled ? call_.fine.group / kBlock : blocks;
    Lookahead ahead = lookahead;
    if (kScaled) std::memset(sums, 0, Rows * kPanel * sizeof(float));
    for (int64_t start = 0; start < blocks; start += group) {
      alignas(kCacheLine) float scales[kPanel];
      if (kScaled) decode_scales(call_, panel, start * kBlock, call_.fine.group, 1, scales, nullptr);
      for (int first = 0; first < kPanel; first += kVectors * kLanes) {
        Tile<Format, Rows, kVectors> tile;
        const Stored* words = static_cast<const Stored*>(call_.values) + (panel * blocks + start) * 2 * kBlockArea;
        words += offset_of(first);
        for (int64_t block = start, end = smaller(start + group, blocks); block < end; ++block) {
          const auto fetch = [&](int offset) {
            if (!kScaled || offset / kBlock % kLineDepths == 0)
              ahead.step<kVectors * kLanes>(words, offset * sizeof(Stored) / kCacheLine);
          };
          tile.add(inputs[block].values, [=](int v) { return words + offset_of(v * kLanes); }, fetch);
          words += 2 * kBlockArea;
        }
        if (kScaled) add_scaled(tile.sums, scales + first, sums + first);
        if (!kScaled) tile.write(sums + first, kPanel);
      }
    }
    lookahead = ahead;
  }

  template <int Rows, int Vectors>
  static ALWAYS_INLINE void add_scaled(const Floats (&group)[Rows][Vectors], const float* scales, float* sums) {
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      const Floats scale = load(scales + v * kLanes) * kE4m3Factor;
      UNROLLED for (int row = 0; row < Rows; ++row) {
        float* sum = sums + row * kPanel + v * kLanes;
        store(sum, fma(group[row][v], scale, load(sum)));
      }
    }
  }

  static constexpr int offset_of(int column) {
    return column / kBlock * kBlockArea + column % kBlock * Format::kDepths;
  }

  const LinearCall& call_;
};

}  // namespace
}  // namespace engine
