// The KV pool's layout, RoPE and the KV write.
//
// A strip is kBlock positions of one KV head: its key blocks (depth is the feature, column the position), then its
// value blocks (the reverse). Both of attention's products are then the loop in tile.h. Latent attention stores
// only the key blocks, and transposes them when it needs values. An int8 pool has a second array, with the
// scales of a strip's keys and then those of its values.
#pragma once

#include "pool_codes.h"

namespace engine {
namespace {

constexpr int kMaxHeadSize = 576;

// The first block of a head that holds a feature of its value.
inline int64_t first_value_block(const AttentionCall& call) { return (call.head_size - call.value_size) / kBlock; }

template <class Stored>
void transpose_block(const Stored* from, Stored* to) {
  for (int row = 0; row < kBlock; ++row) {
    UNROLLED for (int column = 0; column < kBlock; ++column) to[row * kBlock + column] = from[column * kBlock + row];
  }
}

// Two neighbouring words hold two depths of two columns. Those squares move whole, and their middle values swap.
inline void transpose_block(const uint16_t* from, uint16_t* to) {
  constexpr int kSquares = kBlock / 2;
  for (int row = 0; row < kSquares; ++row) {
    UNROLLED for (int column = 0; column < kSquares; ++column) {
      const uint64_t square = load<uint64_t>(from + (column * kSquares + row) * 4);
      const uint64_t change = (square ^ square >> 16) & 0xffff0000;
      store(to + (row * kSquares + column) * 4, square ^ change ^ change << 16);
    }
  }
}

// Consecutive tokens of one sequence that lie in one strip.
struct Run {
  int32_t sequence, first, count;
  int32_t horizon;  // The last position that any of them sees.
};

// One KV head of a run.
template <class Format>
struct Head {
  using Stored = typename Format::Stored;

  const AttentionCall& call;
  const Run run;
  const int64_t kv_head;

  int64_t blocks() const { return ceil_divide(call.head_size, kBlock); }
  int64_t strip_blocks() const { return call.latent ? blocks() : 2 * blocks(); }
  int32_t position(int token) const { return call.positions[run.first + token]; }
  int32_t horizon(int token) const { return call.horizons[run.first + token]; }
  int own_strip() const { return position(0) / kBlock; }
  int last_strip() const { return run.horizon / kBlock; }

  // A strip's place among all of the pool's.
  int64_t strip_number(uint32_t index) const {
    const uint32_t strips = call.strips_per_page;
    const int64_t page = call.page_table[run.sequence * call.table_width + index / strips];
    return (page * call.kv_heads + kv_head) * strips + index % strips;
  }

  Stored* strip_at(int64_t number) const {
    return static_cast<Stored*>(call.pool) + number * strip_blocks() * kBlockArea;
  }
  uint16_t* scales_at(int64_t number) const { return call.scales + number * 2 * kBlock; }

  void rotate(const float* from, int token, float* to) const {
    const int64_t half = call.half;
    const float* angles = call.rotation + (run.first + token) * 2 * half;
    for (int64_t at = 0; at < half; at += kLanes) {
      const Floats cosine = load_first(angles + at, half - at), sine = load_first(angles + half + at, half - at);
      const Floats low = load_first(from + at, half - at), high = load_first(from + half + at, half - at);
      store_first(to + at, half - at, low * cosine - high * sine);
      store_first(to + half + at, half - at, high * cosine + low * sine);
    }
    if (2 * half < call.head_size)
      std::memcpy(to + 2 * half, from + 2 * half, (call.head_size - 2 * half) * sizeof *to);
  }

  // Prefetches what `write` will touch.
  void expect() const {
    fetch_to_write(strip_at(strip_number(own_strip())), strip_blocks() * kBlockArea);
    for (int token = 0; token < run.count; ++token) {
      fetch_to_read(call.keys + offset(token), call.head_size);
      if (!call.latent) fetch_to_read(call.values + offset(token), call.head_size);
    }
  }

  void write() const {
    const int64_t number = strip_number(own_strip());
    Stored* keys = strip_at(number);
    Stored* values = keys + blocks() * kBlockArea;
    for (int token = 0; token < run.count; ++token) {
      const int slot = position(token) % kBlock;
      float rotated[kMaxHeadSize];
      rotate(call.keys + offset(token), token, rotated);
      Stored key[kMaxHeadSize], value[kMaxHeadSize];
      narrow_head(rotated, key, number, slot);
      if (!call.latent) narrow_head(call.values + offset(token), value, number, kBlock + slot);
      for (int64_t block = 0; block < blocks(); ++block) {
        UNROLLED for (int i = 0; i < kBlock; i += Format::kDepths) {
          Stored* to = keys + block * kBlockArea + index_in_block<Format>(i, slot);
          std::memcpy(to, key + block * kBlock + i, Format::kDepths * sizeof *to);
        }
        if (call.latent) continue;
        UNROLLED for (int i = 0; i < kBlock; ++i) {
          values[block * kBlockArea + index_in_block<Format>(slot, i)] = value[block * kBlock + i];
        }
      }
    }
  }

  // Converts a key or a value, and pads it to whole blocks. If it has a scale, that goes to this place of the strip's.
  void narrow_head(const float* from, Stored* to, int64_t strip_number, int place) const {
    if constexpr (kHasCodes<Format>) {
      encode_head(call.pool_type, from, call.head_size, to, call.scales ? scales_at(strip_number) + place : nullptr);
    } else {
      for (int64_t at = 0; at < blocks() * kBlock; at += kLanes)
        narrow(to + at, load_first(from + at, call.head_size - at));
    }
  }

  // What a token's queries are multiplied by to meet codes. Codes do not show that a key or a value was not finite, so
  // the factor is NaN if the token's own is not, and that fails its request in this step.
  float query_factor(int token) const {
    float factor = operand_unit(call.pool_type);
    if (call.keys) factor += zero_if_finite(call.keys + offset(token), call.head_size);
    if (call.values) factor += zero_if_finite(call.values + offset(token), call.head_size);
    return factor;
  }

  // Copies the last strip's values, with zeros in the slots after the run's horizon. Those may hold any bits, and a
  // weight of zero would not cancel a NaN.
  void mask_last_values(const Stored* values, Stored* to) const {
    const int written = run.horizon % kBlock + 1;
    if constexpr (kHasCodes<Format>) {
      std::memset(to, 0, blocks() * kBlockArea);
      for (int64_t block = first_value_block(call); block < blocks(); ++block)
        std::memcpy(to + block * kBlockArea, values + block * kBlockArea, written * kBlock);
      return;
    }
    for (int depth = 0; depth < kBlock; depth += Format::kDepths) {
      const uint32_t keep = depth >= written ? 0 : depth + Format::kDepths <= written ? ~0u : 0xffff;
      for (int64_t block = first_value_block(call); block < blocks(); ++block) {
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
