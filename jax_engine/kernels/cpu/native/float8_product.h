// A band of inputs times a panel of float8_e4m3fn weights, which is [depth blocks, 2, kBlock / 2, kBlock, 2].
//
// It is the float product's tile, run over a chunk of one group at a time and then scaled. The first pass over a chunk
// expands it to float16, which every pass reads. The inputs are not rounded.
#pragma once

#include "destination.h"
#include "panel.h"
#include "scales.h"
#include "tile.h"

namespace engine {
namespace {

class Float8Product {
  static constexpr int kChunkBlocks = 8, kPairArea = 2 * kBlockArea;

 public:
  static constexpr int kRows = kTileRows, kDepths = kBlock;
  struct InputBlock {
    float values[kTileArea];
  };

  explicit Float8Product(const LinearCall& call) : call_(call) {}

  int64_t panel_bytes() const { return call_.blocks * kPairArea; }

  ALWAYS_INLINE void set_row(InputBlock& to, int row, const float* from, int64_t expert, int64_t block) const {
    if (!call_.order) return set_input_row(to.values, row, from + block * kBlock, call_.depth - block * kBlock, kBlock);
    const int32_t* order = call_.order + (expert * call_.blocks + block) * kBlock;
    for (int at = 0; at < kBlock; at += kLanes)
      store(to.values + index_in_inputs(row, at), gather(from, load<Ints>(order + at)));
  }

  ALWAYS_INLINE void multiply(const InputBlock* inputs, const RowTile* tiles, int64_t count, int64_t panel,
                              Lookahead& lookahead, const Destination& destination) const {
    const BandSums<kRows> band(tiles, count, destination);
    Chunk chunk;
    uint32_t group = 0;
    for (int64_t block = 0, group_end = 0; block < call_.blocks; block += chunk.blocks) {
      if (block == group_end) {
        decode_scales(call_, {panel, group++, 1}, chunk.scales, nullptr);
        group_end = smaller(block + call_.fine.group / kBlock, call_.blocks);
      }
      chunk.blocks = smaller(kChunkBlocks, group_end - block);
      const uint8_t* codes = static_cast<const uint8_t*>(call_.values) + panel * panel_bytes() + block * kPairArea;
      band.add_chunk(block == 0, block + chunk.blocks == call_.blocks, [&](int64_t index, int tile_rows, float* sums) {
        const InputBlock* own = inputs + index * call_.blocks + block;
        with_rows<kRows>(tile_rows, [&](auto rows) {
          add_blocks<rows.value>(own, index ? nullptr : codes, chunk, lookahead, sums);
        });
      });
    }
  }

 private:
  struct Float16 : Float32 {
    using Stored = uint16_t;
    static ALWAYS_INLINE Floats operand(const Stored* words, int) { return widen_float16(words); }
  };

  struct Chunk {
    alignas(kCacheLine) uint16_t weights[kChunkBlocks * kPairArea];  // divided by kE4m3Factor
    float scales[kPanel];
    int64_t blocks;
  };

  // Expands two depths of one half of a block.
  static ALWAYS_INLINE void expand(const uint8_t* codes, uint16_t* to) {
    prefetch(codes, kNearBytes);
    UNROLLED for (int column = 0; column < kBlock; column += kHalfLanes) {
      const Float16s pairs = load<Float16s>(codes + 2 * column);
      store(to + column, high_e4m3_as_float16(pairs << 8));
      store(to + kBlock + column, high_e4m3_as_float16(pairs));
    }
  }

  // Adds the chunk's scaled products to `sums`, which is [Rows, kPanel]. `codes` is null if they are expanded already.
  template <int Rows>
  static __attribute__((noinline)) void add_blocks(const InputBlock* inputs, const uint8_t* codes, Chunk& chunk,
                                                   Lookahead& lookahead, float* sums) {
    constexpr int kVectors = vectors_for(Rows);
    Lookahead ahead = lookahead;
    // A single row expands each block between the multiplications of the one before, which leave units idle.
    constexpr bool kOverlaps = Rows == 1 && kVectors == kPanelVectors;
    const int64_t expanded_first = !codes ? 0 : kOverlaps ? kPairArea : chunk.blocks * kPairArea;
#pragma GCC unroll 4
    for (int64_t at = 0; at < expanded_first; at += 2 * kBlock) expand(codes + at, chunk.weights + at);
    for (int first = 0; first < kPanel; first += kVectors * kLanes) {
      Tile<Float16, Rows, kVectors> tile;
      for (int64_t block = 0; block < chunk.blocks; ++block) {
        const uint16_t* weights = chunk.weights + block * kPairArea + offset_of(first);
        const auto columns = [=](int v) { return weights + offset_of(v * kLanes); };
        const auto fetch = [&](int offset) {
          if (offset % kCacheLine == 0) ahead.step_far<kVectors * kLanes>();
        };
        if (kOverlaps && codes && block + 1 < chunk.blocks) {
          UNROLLED for (int depth = 0; depth < kBlock; ++depth) {
            const int64_t at = (block + 1) * kPairArea + 2 * depth * kBlock;
            fetch(depth * kBlock);
            expand(codes + at, chunk.weights + at);
            tile.step(inputs[block].values, columns, depth);
          }
        } else {
          tile.add(inputs[block].values, columns, fetch);
        }
      }
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        const Floats scale = load(chunk.scales + first + v * kLanes) * kE4m3Factor;
        UNROLLED for (int row = 0; row < Rows; ++row) {
          float* sum = sums + row * kPanel + first + v * kLanes;
          store(sum, fma(tile.sums[row][v], scale, load(sum)));
        }
      }
    }
    lookahead = ahead;
  }

  static constexpr int offset_of(int column) { return column / kBlock * kBlockArea + column % kBlock; }

  const LinearCall& call_;
};

}  // namespace
}  // namespace engine
