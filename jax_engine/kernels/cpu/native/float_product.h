// A tile of inputs times a panel of float32 or bfloat16 weights, which is [depth blocks, 2, block].
#pragma once

#include "destination.h"
#include "panel.h"
#include "tile.h"

namespace engine {
namespace {

template <class Format>
class FloatProduct {
  using Stored = typename Format::Stored;

 public:
  static constexpr int kRows = kTileRows, kDepths = kBlock;
  struct InputBlock {
    typename Format::Input values[kTileArea];
  };

  explicit FloatProduct(const LinearCall& call) : call_(call) {}

  int64_t panel_bytes() const { return call_.blocks * 2 * kBlockArea * sizeof(Stored); }

  ALWAYS_INLINE void set_row(InputBlock& to, int row, const float* from, int64_t, int64_t block) const {
    set_input_row(to.values, row, from + block * kBlock, call_.depth - block * kBlock, kBlock);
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
  template <int Rows>
  __attribute__((noinline)) void multiply_tile(const InputBlock* inputs, int64_t panel, Lookahead& lookahead,
                                               float* sums) const {
    constexpr int kVectors = vectors_for(Rows);
    const int64_t blocks = call_.blocks;
    Lookahead ahead = lookahead;
    for (int first = 0; first < kPanel; first += kVectors * kLanes) {
      Tile<Format, Rows, kVectors> tile;
      const Stored* words = static_cast<const Stored*>(call_.values) + panel * blocks * 2 * kBlockArea;
      words += offset_of(first);
      for (int64_t block = 0; block < blocks; ++block, words += 2 * kBlockArea) {
        tile.add(
            inputs[block].values, [=](int v) { return words + offset_of(v * kLanes); },
            [&](int offset) { ahead.step<kVectors * kLanes>(words, offset * sizeof(Stored) / kCacheLine); });
      }
      tile.write(sums + first, kPanel);
    }
    lookahead = ahead;
  }

  static constexpr int offset_of(int column) {
    return column / kBlock * kBlockArea + column % kBlock * Format::kDepths;
  }

  const LinearCall& call_;
};

}  // namespace
}  // namespace engine
