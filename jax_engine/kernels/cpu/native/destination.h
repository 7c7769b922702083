// Where a product's sums go, with the addend, bias, activation and gate applied to each tile as it is finished.
#pragma once

#include "activation.h"
#include "addends.h"

namespace engine {
namespace {

// Rows of one expert, counted in the order that `assignments` sorts them into.
struct RowTile {
  int32_t expert, first, rows;
};

ALWAYS_INLINE int64_t output_row(const LinearCall& call, int64_t sorted) {
  return call.assignments ? call.assignments[sorted] : sorted;
}

// The columns of an output that one panel yields.
class Destination {
 public:
  Destination(const LinearCall& call, int64_t expert, int64_t panel)
      : call_(call), bias_(call.bias ? call.bias + (expert * call.panels + panel) * kPanel : nullptr),
        columns_(call.gated ? kBlock : kPanel) {
    const LinearCall::Output* output = call.outputs;
    int64_t first = panel * columns_;
    for (; first >= output->width; ++output) first -= round_up(output->width, columns_);
    data_ = output->data + first, stride_ = output->width, room_ = output->width - first;
    for (int half = 0; call.addends.choices && half < 2; ++half) {
      addends_[half] = call.gated ? HalfAddend(call.addends, half, first)
                                  : HalfAddend(call.addends, output - call.outputs, first + half * kBlock);
    }
  }

  // Prefetches the output rows. They lie far apart, so each would otherwise miss the cache at the end of the tile.
  void expect(RowTile tile) const {
    for (int row = 0; row < tile.rows; ++row) fetch_to_write(row_of(tile, row), smaller(columns_, room_));
    if (call_.addends.choices) fetch_addends(tile);
  }

  // The sums are [rows, kPanel].
  void write(RowTile tile, float* sums) const {
    if (call_.addends.choices) add_addends(tile, sums);
    // With a shallow product, choosing the fusion for each vector would cost as much as applying it.
    const bool is_whole = !call_.gated && room_ >= kPanel;
    if (is_whole && call_.activation == Activation::kNone) return write(tile, sums, Activation::kNone, false, kPanel);
    if (is_whole && call_.activation == Activation::kGelu) return write(tile, sums, Activation::kGelu, false, kPanel);
    if (is_whole && call_.activation == Activation::kGeluTanh)
      return write(tile, sums, Activation::kGeluTanh, false, kPanel);
    if (call_.gated && room_ >= kBlock && call_.activation == Activation::kSilu)
      return write(tile, sums, Activation::kSilu, true, kBlock);
    write(tile, sums, call_.activation, call_.gated, smaller(columns_, room_));
  }

 private:
  ALWAYS_INLINE void write(RowTile tile, const float* sums, Activation activation, bool gated, int columns) const {
    const float* const bias = bias_;
    const float limit = call_.limit;
    for (int row = 0; row < tile.rows; ++row) {
      const auto biased = [&](int column) {
        const Floats sum = load(sums + row * kPanel + column);
        return bias ? sum + load(bias + column) : sum;
      };
      float* to = row_of(tile, row);
#pragma GCC unroll 2
      for (int column = 0; column < columns; column += kLanes) {
        Floats value = activate(activation, limit, biased(column));
        if (gated) value *= gated_operand(activation, limit, biased(kBlock + column));
        store_first(to + column, columns - column, value);
      }
    }
  }

  // Calls body(the row in the tile, the row in the output, its choice of B) for each row that has an addend.
  template <class Body>
  ALWAYS_INLINE void for_adapted_rows(RowTile tile, Body body) const {
    for (int row = 0; row < tile.rows; ++row) {
      const int64_t at = output_row(call_, tile.first + row), choice = call_.addends.choices[at];
      if (choice >= 0 && choice < call_.addends.count) body(row, at, choice);
    }
  }

  __attribute__((noinline)) void fetch_addends(RowTile tile) const {
    for_adapted_rows(tile, [&](int, int64_t, int64_t choice) {
      const uint64_t bit = uint64_t{1} << choice % 64;
      if (!(fetched_ & bit)) addends_[0].fetch(choice), addends_[1].fetch(choice);
      fetched_ |= bit;
    });
  }

  __attribute__((noinline)) void add_addends(RowTile tile, float* sums) const {
    for_adapted_rows(tile, [&](int row, int64_t at, int64_t choice) {
      UNROLLED for (int half = 0; half < 2; ++half) addends_[half].add(at, choice, sums + row * kPanel + half * kBlock);
    });
  }

  float* row_of(RowTile tile, int row) const { return data_ + output_row(call_, tile.first + row) * stride_; }

  const LinearCall& call_;
  const float* const bias_;
  const int columns_;
  float* data_;
  int64_t stride_, room_;
  HalfAddend addends_[2];
  mutable uint64_t fetched_ = 0;  // a bit for each choice, modulo 64
};

// The sums of a band's tiles, for a product that passes over the band once for each chunk of the depth.
template <int Rows>
class BandSums {
 public:
  BandSums(const RowTile* tiles, int64_t count, const Destination& destination)
      : tiles_(tiles), count_(count), destination_(destination),
        sums_(scratch<float>(Scratch::kTask, count * Rows * kPanel)) {}

  // Calls add(index, rows, sums) for each tile, whose sums are [rows, kPanel]. After the last chunk they are written.
  template <class Add>
  ALWAYS_INLINE void add_chunk(bool is_first, bool is_last, Add add) const {
    for (int64_t index = 0; index < count_; ++index) {
      const RowTile tile = tiles_[index];
      float* sums = sums_ + index * Rows * kPanel;
      for (int row = 0; is_first && row < tile.rows; ++row) {
        UNROLLED for (int at = 0; at < kPanel; at += kLanes) store(sums + row * kPanel + at, Floats{});
      }
      if (is_last) destination_.expect(tile);
      add(index, tile.rows, sums);
      if (is_last) destination_.write(tile, sums);
    }
  }

 private:
  const RowTile* const tiles_;
  const int64_t count_;
  const Destination& destination_;
  float* const sums_;
};

}  // namespace
}  // namespace engine
