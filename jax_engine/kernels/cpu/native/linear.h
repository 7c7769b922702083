// inputs × weights, with the bias, activation and gate applied to each tile as it is finished.
//
// The weights are [panels, depth blocks, 2, block], so a thread reads one forward stream.
#pragma once

#include "tile.h"

namespace engine {
namespace {

constexpr int64_t kBandBytes = 256 << 10;  // The inputs of a band of tiles stay in the second-level cache.
constexpr int64_t kPrefetchBytes = 4096;

// Short tiles take a whole panel at once, or as much as fits, to have enough independent sums in flight.
constexpr int vectors_for(int rows) { return smaller(rows * 4 <= kRegisters / 2 ? 4 : 2, kPanel / kLanes); }

// The weights that will be needed next, requested a few lines at a time while the arithmetic runs.
struct Lookahead {
  uintptr_t address;
  int64_t lines_per_block;
};

template <class Format, int Rows>
__attribute__((noinline)) void multiply_panel(const typename Format::Input* inputs,
                                              const typename Format::Stored* panel, int64_t blocks,
                                              Lookahead& lookahead, float* sums) {
  constexpr int kVectors = vectors_for(Rows);
  const int64_t lines = lookahead.lines_per_block;
  uintptr_t ahead = lookahead.address;
  for (int first = 0; first < kPanel; first += kVectors * kLanes) {
    Tile<Format, Rows, kVectors> tile;
    const auto* words = panel + first / kBlock * kBlockArea + first % kBlock * Format::kDepths;
    for (int64_t block = 0; block < blocks; ++block, words += 2 * kBlockArea, ahead += lines * kCacheLine) {
      prefetch(ahead, lines);
      tile.add(inputs + block * kTileArea, [=](int v) {
        return words + v * kLanes / kBlock * kBlockArea + v * kLanes % kBlock * Format::kDepths;
      });
    }
    tile.write(sums + first, kPanel);
  }
  lookahead.address = ahead;
}

ALWAYS_INLINE Floats activate(Activation activation, Floats x) {
  return activation == Activation::kSilu ? x / (1 + exp(-x)) : x;
}

// Turns a tile's sums, [rows, kPanel], into columns of the output that the panel belongs to.
void finish_tile(const LinearCall& call, int64_t panel, int64_t first_row, int64_t rows, const float* sums) {
  const int columns = call.gated ? kBlock : kPanel;
  const LinearCall::Output* output = call.outputs;
  int64_t first = panel * columns;
  for (; first >= output->width; ++output) first -= round_up(output->width, columns);
  for (int64_t row = 0; row < rows; ++row) {
    const auto biased = [&](int column) {
      const Floats sum = load(sums + row * kPanel + column);
      return call.bias ? sum + load(call.bias + panel * kPanel + column) : sum;
    };
    float* to = output->data + (first_row + row) * output->width + first;
    for (int column = 0; column < columns; column += kLanes) {
      const Floats value = activate(call.activation, biased(column));
      store_first(to + column, output->width - first - column, call.gated ? value * biased(kBlock + column) : value);
    }
  }
}

template <class Format>
void linear(const LinearCall& call, int threads) {
  using Input = typename Format::Input;
  using Stored = typename Format::Stored;
  if (call.rows == 0) return;
  const int64_t blocks = ceil_divide(call.depth, kBlock), tile_size = blocks * kTileArea;
  const int64_t height = tile_height(call.rows), tiles = ceil_divide(call.rows, height);
  const auto rows_in = [&](int64_t tile) { return smaller(height, call.rows - tile * height); };

  Input* inputs = scratch<Input>(Scratch::kCall, tiles * tile_size);
  parallel_for(threads, tiles, [&](int64_t tile) {
    for (int64_t row = 0; row < rows_in(tile); ++row) {
      const float* from = call.inputs + (tile * height + row) * call.depth;
      set_input_row(inputs + tile * tile_size, row, from, call.depth, blocks * kBlock);
    }
  });

  const int64_t bands = ceil_divide(tiles, larger(4, kBandBytes / (tile_size * sizeof(Input))));
  const int64_t panel_size = blocks * 2 * kBlockArea;
  parallel_for(threads, bands * call.panel_count, [&](int64_t task) {
    const int64_t band = task / call.panel_count, panel = task % call.panel_count;
    const int64_t first = tiles * band / bands, end = tiles * (band + 1) / bands;
    const Stored* weights = static_cast<const Stored*>(call.panels) + panel * panel_size;
    // One pass over a panel reads just ahead of itself. Several passes share the fetching of the next panel.
    const int64_t passes = (end - first) * kPanel / (vectors_for(height) * kLanes);
    const int64_t distance = passes == 1 ? kPrefetchBytes : panel_size * sizeof(Stored);
    Lookahead lookahead{reinterpret_cast<uintptr_t>(weights) + distance,
                        ceil_divide(2 * kBlockArea * sizeof(Stored) / kCacheLine, passes)};
    for (int64_t tile = first; tile < end; ++tile) {
      alignas(kCacheLine) float sums[kTileRows * kPanel];
      with_rows(rows_in(tile), [&](auto rows) {
        multiply_panel<Format, rows.value>(inputs + tile * tile_size, weights, blocks, lookahead, sums);
      });
      finish_tile(call, panel, tile * height, rows_in(tile), sums);
    }
  });
}

}  // namespace
}  // namespace engine
