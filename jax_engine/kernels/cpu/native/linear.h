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

// The next panel. While several passes run over this one from the cache, they share the work of fetching it.
struct Lookahead {
  const void* panel;
  int64_t offset, bytes_per_step;
};

template <class Format, int Rows>
__attribute__((noinline)) void multiply_panel(const typename Format::Input* inputs,
                                              const typename Format::Stored* panel, int64_t blocks,
                                              Lookahead& lookahead, float* sums) {
  constexpr int kVectors = vectors_for(Rows);
  Lookahead ahead = lookahead;
  for (int first = 0; first < kPanel; first += kVectors * kLanes) {
    Tile<Format, Rows, kVectors> tile;
    const auto* words = panel + first / kBlock * kBlockArea + first % kBlock * Format::kDepths;
    for (int64_t block = 0; block < blocks; ++block, words += 2 * kBlockArea) {
      const auto columns = [=](int v) {
        return words + v * kLanes / kBlock * kBlockArea + v * kLanes % kBlock * Format::kDepths;
      };
      tile.add(inputs + block * kTileArea, columns, [&](int offset) {
        if (first == 0) {  // In address order, which memory serves faster than the order of use.
          prefetch(words + 2 * offset, kPrefetchBytes);
          prefetch(words + 2 * offset, kPrefetchBytes + kCacheLine);
        }
        if (ahead.bytes_per_step) prefetch<kSecondLevel>(ahead.panel, ahead.offset += ahead.bytes_per_step);
      });
    }
    tile.write(sums + first, kPanel);
  }
  lookahead = ahead;
}

ALWAYS_INLINE Floats activate(Activation activation, Floats x) {
  return activation == Activation::kSilu ? x / (1 + exp(-x)) : x;
}

// The columns of an output that one panel yields.
class Destination {
 public:
  Destination(const LinearCall& call, int64_t panel)
      : call_(call), bias_(call.bias ? call.bias + panel * kPanel : nullptr), columns_(call.gated ? kBlock : kPanel) {
    const LinearCall::Output* output = call.outputs;
    int64_t first = panel * columns_;
    for (; first >= output->width; ++output) first -= round_up(output->width, columns_);
    data_ = output->data + first, stride_ = output->width, room_ = output->width - first;
  }

  // Rows lie far apart, so each would otherwise be a cache miss at the end of the tile.
  void expect(int64_t first_row, int64_t rows) const {
    for (int64_t row = first_row; row < first_row + rows; ++row)
      for (int column = 0; column < columns_; column += kBlock) prefetch(data_ + row * stride_ + column);
  }

  // The sums are [rows, kPanel].
  void write(int64_t first_row, int64_t rows, const float* sums) const {
    for (int64_t row = 0; row < rows; ++row) {
      const auto biased = [&](int column) {
        const Floats sum = load(sums + row * kPanel + column);
        return bias_ ? sum + load(bias_ + column) : sum;
      };
      for (int column = 0; column < columns_; column += kLanes) {
        const Floats value = activate(call_.activation, biased(column));
        store_first(data_ + (first_row + row) * stride_ + column, room_ - column,
                    call_.gated ? value * biased(kBlock + column) : value);
      }
    }
  }

 private:
  const LinearCall& call_;
  const float* const bias_;
  const int columns_;
  float* data_;
  int64_t stride_, room_;
};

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
    const int64_t passes = (end - first) * kPanel / (vectors_for(height) * kLanes);
    Lookahead lookahead{weights + panel_size, 0, passes > 1 ? ceil_divide(2 * kCacheLine, passes) : 0};
    const Destination destination(call, panel);
    for (int64_t tile = first; tile < end; ++tile) {
      destination.expect(tile * height, rows_in(tile));
      alignas(kCacheLine) float sums[kTileRows * kPanel];
      with_rows(rows_in(tile), [&](auto rows) {
        multiply_panel<Format, rows.value>(inputs + tile * tile_size, weights, blocks, lookahead, sums);
      });
      destination.write(tile * height, rows_in(tile), sums);
    }
  });
}

}  // namespace
}  // namespace engine
