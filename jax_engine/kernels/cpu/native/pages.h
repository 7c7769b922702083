// The KV pool's layout, RoPE and the KV write.
//
// A strip is kBlock positions of one KV head: its key blocks (depth is the feature, column the position), then its
// value blocks (the reverse). Both of attention's products are then the loop in tile.h.
#pragma once

#include "tile.h"

namespace engine {
namespace {

constexpr int kMaxHeadSize = 512;

// Consecutive tokens of one sequence that lie in one strip.
struct Run {
  int32_t sequence, first, count;
};

// A run's part in one KV head.
template <class Format>
struct Head {
  using Stored = typename Format::Stored;

  const AttentionCall& call;
  const Run run;
  const int64_t kv_head;

  int64_t blocks() const { return ceil_divide(call.head_size, kBlock); }
  int32_t position(int token) const { return call.positions[run.first + token]; }
  int last_strip() const { return position(0) / kBlock; }

  Stored* strip(uint32_t index) const {
    const uint32_t strips = call.strips_per_page;
    const int64_t page = call.page_table[run.sequence * call.table_width + index / strips];
    const int64_t at = (page * call.kv_heads + kv_head) * strips + index % strips;
    return static_cast<Stored*>(call.pool) + at * 2 * blocks() * kBlockArea;
  }

  void rotate(const float* from, int token, float* to) const {
    const int64_t half = call.head_size / 2;
    const float* angles = call.rotation + (run.first + token) * call.head_size;
    for (int64_t at = 0; at < half; at += kLanes) {
      const Floats cosine = load_first(angles + at, half - at), sine = load_first(angles + half + at, half - at);
      const Floats low = load_first(from + at, half - at), high = load_first(from + half + at, half - at);
      store_first(to + at, half - at, low * cosine - high * sine);
      store_first(to + half + at, half - at, high * cosine + low * sine);
    }
  }

  // Fetches what `write` will touch.
  void expect() const {
    fetch_to_write(strip(last_strip()), 2 * blocks() * kBlockArea);
    for (int token = 0; token < run.count; ++token) {
      fetch_to_read(call.keys + offset(token), call.head_size);
      fetch_to_read(call.values + offset(token), call.head_size);
    }
  }

  void write() const {
    Stored* keys = strip(last_strip());
    Stored* values = keys + blocks() * kBlockArea;
    for (int token = 0; token < run.count; ++token) {
      const int slot = position(token) % kBlock;
      float rotated[kMaxHeadSize];
      rotate(call.keys + offset(token), token, rotated);
      for (int64_t block = 0; block < blocks(); ++block) {
        Stored key[kBlock], value[kBlock];
        for (int64_t lane = 0, at = block * kBlock; lane < kBlock; lane += kLanes, at += kLanes) {
          narrow(key + lane, load_first(rotated + at, call.head_size - at));
          narrow(value + lane, load_first(call.values + offset(token) + at, call.head_size - at));
        }
        UNROLLED for (int i = 0; i < kBlock; i += Format::kDepths) {
          store(keys + block * kBlockArea + index_in_block<Format>(i, slot), load<uint32_t>(key + i));
        }
        UNROLLED for (int i = 0; i < kBlock; ++i) {
          values[block * kBlockArea + index_in_block<Format>(slot, i)] = value[i];
        }
      }
    }
  }

  // Copies the last strip's values. The slots after the run hold anything, and a weight of zero would not cancel a NaN.
  void mask_last_values(Stored* to) const {
    const Stored* values = strip(last_strip()) + blocks() * kBlockArea;
    const int written = position(run.count - 1) % kBlock + 1;
    for (int depth = 0; depth < kBlock; depth += Format::kDepths) {
      const uint32_t keep = depth >= written ? 0 : depth + Format::kDepths <= written ? ~0u : 0xffff;
      for (int64_t block = 0; block < blocks(); ++block) {
        UNROLLED for (int column = 0; column < kBlock; column += kLanes) {
          const int64_t at = block * kBlockArea + index_in_block<Format>(depth, column);
          store(to + at, load<Words>(values + at) & keep);
        }
      }
    }
  }

  int64_t offset(int token) const { return ((run.first + token) * call.kv_heads + kv_head) * call.head_size; }
};

}  // namespace
}  // namespace engine
