// Adds B A x, an adapter's addend, to a tile's sums. Rows of one tile may have different adapters, or none.
#pragma once

#include "tile.h"

namespace engine {
namespace {

// The part of one matrix's Bs that yields one half of a panel.
class HalfAddend {
 public:
  HalfAddend() = default;
  HalfAddend(const Addends& addends, int64_t matrix, int64_t column)
      : rank_(addends.rank), width_(addends.width), is_bfloat16_(addends.is_bfloat16),
        narrow_(addends.narrow + (addends.first + matrix) * addends.rank) {
    const int64_t panel_bytes = ceil_divide(rank_, kBlock) * 2 * block_bytes();
    const int64_t offset = column / kPanel * panel_bytes + column % kPanel / kBlock * block_bytes();
    values_ = beyond(addends.stacks[matrix].values, offset);
    stride_ = addends.stacks[matrix].panels * panel_bytes;
  }

  ALWAYS_INLINE void fetch(int64_t choice) const {
    const char* values = static_cast<const char*>(values_) + choice * stride_;
    for (int64_t at = 0; at < rank_; at += kBlock, values += 2 * block_bytes()) fetch_to_read(values, block_bytes());
  }

  ALWAYS_INLINE void add(int64_t row, int64_t choice, float* sums) const {
    is_bfloat16_ ? add_as<Bfloat16>(row, choice, sums) : add_as<Float32>(row, choice, sums);
  }

 private:
  int64_t block_bytes() const { return kBlockArea * (is_bfloat16_ ? 2 : 4); }

  template <class Format>
  ALWAYS_INLINE void add_as(int64_t row, int64_t choice, float* sums) const {
    constexpr int kVectors = kBlock / kLanes;
    const auto* words = static_cast<const typename Format::Stored*>(beyond(values_, choice * stride_));
    Tile<Format, 1, kVectors> tile;
    for (int64_t at = 0; at < rank_; at += kBlock, words += 2 * kBlockArea) {
      alignas(kCacheLine) typename Format::Input inputs[kBlock];
      set_input_row(inputs, 0, narrow_ + row * width_ + at, rank_ - at, kBlock);
      UNROLLED for (int depth = 0; depth < kBlock; depth += Format::kDepths)
        tile.step(inputs, [=](int v) { return words + v * kLanes * Format::kDepths; }, depth);
    }
    UNROLLED for (int v = 0; v < kVectors; ++v) store(sums + v * kLanes, load(sums + v * kLanes) + tile.sums[0][v]);
  }

  int64_t rank_, width_;
  bool is_bfloat16_;
  const float* narrow_;
  const void* values_;
  int64_t stride_;  // in bytes, from one B of the stack to the next
};

}  // namespace
}  // namespace engine
