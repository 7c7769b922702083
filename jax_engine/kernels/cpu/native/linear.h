// inputs × weights, for a dense layer or for experts.
//
// The rows are cut into tiles that fit the registers, and the tiles into bands that fit the second-level cache. A task
// is one band times one panel, so a thread reads the weights as one forward stream. A dense layer is a single expert.
#pragma once

#include "destination.h"
#include "float8_product.h"
#include "float_product.h"
#include "integer_product.h"

namespace engine {
namespace {

constexpr int64_t kBandBytes = 256 << 10;
// Each band reads the weights once. So however deep the product, a decode step of this many requests is one band.
constexpr int kLeastBandRows = 32;

// A range of one expert's tiles, whose inputs fit the second-level cache together.
struct Band {
  int32_t first, end;
};

// Rounds the inputs into the type and layout that the product reads. A task is a slice of one tile's depth.
template <class Product>
auto prepare_inputs(const Product& product, const LinearCall& call, const RowTile* tiles, int64_t count, int threads) {
  auto* inputs = scratch<typename Product::InputBlock>(Scratch::kInputs, count * call.blocks);
  threads = threads_for((tiles[count - 1].first + tiles[count - 1].rows) * call.depth, threads);
  const int64_t slices = smaller(ceil_divide(2 * threads - 1, count), call.blocks);
  parallel_for(threads, count * slices, [&](int64_t task) {
    const RowTile tile = tiles[task / slices];
    const int64_t first = task % slices * call.blocks / slices, end = (task % slices + 1) * call.blocks / slices;
    auto* own = inputs + task / slices * call.blocks;
    const auto source = [&](int row) {
      return call.inputs + output_row(call, tile.first + row) / call.repeats * call.depth;
    };
    for (int row = 0; row < tile.rows; ++row) {
      const float *from = source(row), *next = source(smaller(row + 1, tile.rows - 1));
      for (int64_t block = first; block < end; ++block) {
        fetch_to_read(next + block * Product::kDepths, Product::kDepths);
        product.set_row(own[block], row, from, tile.expert, block);
      }
    }
  });
  return inputs;
}

template <class Product>
void linear(const LinearCall& call, int threads) {
  const Product product(call);
  int64_t tile_count = 0, band_count = 0;
  for (int64_t expert = 0; expert < call.experts; ++expert)
    tile_count += ceil_divide(call.counts[expert], Product::kRows);
  if (tile_count == 0) return;
  RowTile* tiles = scratch<RowTile>(Scratch::kTiles, tile_count);
  Band* bands = scratch<Band>(Scratch::kBands, tile_count);
  constexpr int64_t kLeastTiles = larger(4, ceil_divide(kLeastBandRows, Product::kRows));
  const int64_t cached_tiles = larger(kLeastTiles, kBandBytes / (call.blocks * sizeof(typename Product::InputBlock)));
  const int64_t shared_tiles = ceil_divide(tile_count * call.panels, kTasksPerThread * threads);
  const int64_t tiles_per_band = smaller(cached_tiles, shared_tiles);
  for (int32_t expert = 0, tile = 0, row = 0; expert < call.experts; row += call.counts[expert++]) {
    const int64_t own_tiles = ceil_divide(call.counts[expert], Product::kRows);
    share_evenly(own_tiles, ceil_divide(own_tiles, tiles_per_band),
                 [&](int32_t first, int32_t count) { bands[band_count++] = {tile + first, tile + first + count}; });
    share_evenly(call.counts[expert], own_tiles,
                 [&](int32_t first, int32_t count) { tiles[tile++] = {expert, row + first, count}; });
  }
  const auto* inputs = prepare_inputs(product, call, tiles, tile_count, threads);

  const auto panel_of = [&](int64_t task) {
    return tiles[bands[task / call.panels].first].expert * call.panels + task % call.panels;
  };
  const int64_t tasks = band_count * call.panels;
  parallel_for(threads, tasks, [&](int64_t task) {
    const Band band = bands[task / call.panels];
    const int64_t passes = (band.end - band.first) * kPanel / (vectors_for(tiles[band.first].rows) * kLanes);
    const int64_t panel = panel_of(task), bytes = product.panel_bytes();
    const int64_t next = passes > 1 ? panel_of(task_after(task, tasks, threads)) * bytes : panel * bytes + kFarBytes;
    Lookahead lookahead{beyond(call.values, next), ceil_divide(2 * kCacheLine, passes)};
    const Destination destination(call, tiles[band.first].expert, task % call.panels);
    product.multiply(inputs + band.first * call.blocks, tiles + band.first, band.end - band.first, panel, lookahead,
                     destination);
  });
}

}  // namespace
}  // namespace engine
