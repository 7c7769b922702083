// RoPE, the KV write and causal attention over pages, for prefill and decode in one batch.
//
// A strip is kBlock positions of one KV head: its key blocks (depth is the feature, column the position), then its
// value blocks (the reverse). Both products are then the loop in tile.h, over rows that are (token, query head).
// The softmax runs over spans at fixed absolute positions, which are merged in order. So a token's result does not
// depend on which other tokens share its tile, or on the step in which its keys were written.
#pragma once

#include "tile.h"

namespace engine {
namespace {

constexpr int kSpanStrips = 16, kSpan = kSpanStrips * kBlock;
constexpr int kMaxHeadSize = 512;
constexpr float kLowest = -1e38f;  // The peak of no scores. It is finite, so merging such a span changes nothing.

// Consecutive tokens of one sequence that lie in one strip.
struct Run {
  int32_t sequence, first, count;
};

template <class Format>
class HeadAttention {
  using Input = typename Format::Input;
  using Stored = typename Format::Stored;

 public:
  HeadAttention(const AttentionCall& call, Run run, int64_t kv_head)
      : call_(call), run_(run), kv_head_(kv_head), group_(call.heads / call.kv_heads),
        blocks_(ceil_divide(call.head_size, kBlock)), padded_(blocks_ * kBlock) {}

  void write() const {
    const int64_t position = call_.positions[run_.first];
    Stored* keys = strip(position / kBlock);
    Stored* values = keys + blocks_ * kBlockArea;
    expect(call_.keys, call_.kv_heads, 1);
    expect(call_.values, call_.kv_heads, 1);
    for (int token = 0; token < run_.count; ++token) {
      const int64_t offset = ((run_.first + token) * call_.kv_heads + kv_head_) * call_.head_size;
      const int slot = position % kBlock + token;
      float rotated[kMaxHeadSize];
      rotate(call_.keys + offset, run_.first + token, rotated);
      for (int64_t block = 0; block < blocks_; ++block) {
        Stored key[kBlock], value[kBlock];
        for (int64_t lane = 0, at = block * kBlock; lane < kBlock; lane += kLanes, at += kLanes) {
          narrow(key + lane, load_first(rotated + at, call_.head_size - at));
          narrow(value + lane, load_first(call_.values + offset + at, call_.head_size - at));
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

  void attend() const {
    Work& work = *scratch<Work>(Scratch::kTask, 1);
    expect(call_.queries, call_.heads, group_);
    expect(call_.outputs, call_.heads, group_);
    mask_last_values(work);
    const int64_t rows = run_.count * group_;
    share_evenly(rows, ceil_divide(rows, kTileRows), [&](int first, int count) { attend_tile(work, first, count); });
  }

 private:
  static constexpr int kPartWidth = kMaxHeadSize + kBlock;  // Rows a power of two apart would share cache sets.

  struct Work {
    Input queries[kMaxHeadSize / kBlock * kTileArea];
    float scores[kTileRows][kSpan];
    Input weights[kSpanStrips * kTileArea];
    float part[kTileRows][kPartWidth], sum[kTileRows][kPartWidth];
    Stored last_values[kMaxHeadSize / kBlock * kBlockArea];
    const Stored* values[kSpanStrips];
  };

  // A softmax so far: its largest score, and the total of exp(score - peak).
  struct Softmax {
    float peak, total;
  };

  int32_t last_position() const { return call_.positions[run_.first + run_.count - 1]; }

  Stored* strip(uint32_t index) const {
    const uint32_t strips = call_.strips_per_page;
    const int64_t page = call_.page_table[run_.sequence * call_.table_width + index / strips];
    const int64_t at = (page * call_.kv_heads + kv_head_) * strips + index % strips;
    return static_cast<Stored*>(call_.pool) + at * 2 * blocks_ * kBlockArea;
  }

  // Fetches this task's part of a [tokens, heads, head_size] array, whose stride the processor would not follow.
  void expect(const float* array, int64_t heads, int64_t own_heads) const {
    for (int64_t token = run_.first; token < run_.first + run_.count; ++token) {
      const float* own = array + (token * heads + kv_head_ * own_heads) * call_.head_size;
      for (int64_t at = 0; at < own_heads * call_.head_size; at += kCacheLine / sizeof(float)) prefetch(own + at);
    }
  }

  void rotate(const float* from, int64_t token, float* to) const {
    const int64_t half = call_.head_size / 2;
    const float* angles = call_.rotation + token * call_.head_size;
    for (int64_t at = 0; at < half; at += kLanes) {
      const Floats cosine = load_first(angles + at, half - at), sine = load_first(angles + half + at, half - at);
      const Floats low = load_first(from + at, half - at), high = load_first(from + half + at, half - at);
      store_first(to + at, half - at, low * cosine - high * sine);
      store_first(to + half + at, half - at, high * cosine + low * sine);
    }
  }

  // The slots after the run hold anything, and a weight of zero would not cancel a NaN.
  void mask_last_values(Work& work) const {
    const Stored* values = strip(last_position() / kBlock) + blocks_ * kBlockArea;
    const int written = last_position() % kBlock + 1;
    for (int depth = 0; depth < kBlock; depth += Format::kDepths) {
      const uint32_t keep = depth >= written ? 0 : depth + Format::kDepths <= written ? ~0u : 0xffff;
      for (int64_t block = 0; block < blocks_; ++block) {
        UNROLLED for (int column = 0; column < kBlock; column += kLanes) {
          const int64_t at = block * kBlockArea + index_in_block<Format>(depth, column);
          store(work.last_values + at, load<Words>(values + at) & keep);
        }
      }
    }
  }

  // The first tile of a run finds the pages cold, so it fetches these values and the next keys as it goes.
  template <int Rows>
  __attribute__((noinline)) void score(Work& work, int first_strip, int strips, bool cold) const {
    const int last_strip = last_position() / kBlock;
    for (int first = 0; first < strips * kBlock; first += 2 * kLanes) {
      const Stored* keys[2];
      const Stored* next_keys[2];
      UNROLLED for (int v = 0; v < 2; ++v) {
        const int column = first + v * kLanes, index = smaller(first_strip + column / kBlock, last_strip);
        const Stored* own = strip(index);
        work.values[column / kBlock] = index == last_strip ? work.last_values : own + blocks_ * kBlockArea;
        keys[v] = own + column % kBlock * Format::kDepths;
        next_keys[v] = strip(smaller(index + 2, last_strip));
      }
      Tile<Format, Rows, 2> tile;
      for (int64_t block = 0; block < blocks_; ++block) {
        const auto columns = [&](int v) { return keys[v] + block * kBlockArea; };
        tile.add(work.queries + block * kTileArea, columns, [&](int offset) {
          if (!cold) return;
          UNROLLED for (int v = 0; v < 2; v += kBlock / kLanes) {
            prefetch(columns(v) + offset, blocks_ * kBlockArea * sizeof(Stored));
            prefetch(next_keys[v] + block * kBlockArea + offset);
          }
        });
      }
      tile.write(work.scores[0] + first, kSpan);
    }
  }

  // Turns the scores that a row sees, up to column `own`, into weights, and the rest into zeros.
  Softmax weigh(Work& work, int row, int columns, int32_t own) const {
    float* scores = work.scores[row];
    Floats peaks = splat(kLowest), totals{};
    for (int at = 0; at < columns; at += kLanes) {
      const Words distance = Words(own - at - lane_numbers());  // A later column's wraps round, out of any window.
      const Floats score = distance < uint32_t(call_.window) ? load(scores + at) * call_.scale : splat(-kInfinity);
      store(scores + at, score);
      peaks = maximum(peaks, score);
    }
    const float peak = max_lane(peaks);
    for (int at = 0; at < columns; at += kLanes) {
      const Floats weight = exp(load(scores + at) - peak);
      narrow(work.weights + index_in_inputs(row, at), weight);
      totals += weight;
    }
    return {peak, sum_lanes(totals)};
  }

  template <int Rows>
  __attribute__((noinline)) void mix(Work& work, int strips) const {
    for (int64_t first = 0; first < padded_; first += 2 * kLanes) {
      int64_t offsets[2];
      UNROLLED for (int v = 0; v < 2; ++v) {
        const int64_t column = smaller(first + v * kLanes, padded_ - kLanes);
        offsets[v] = column / kBlock * kBlockArea + column % kBlock * Format::kDepths;
      }
      Tile<Format, Rows, 2> tile;
      for (int index = 0; index < strips; ++index)
        tile.add(work.weights + index * kTileArea, [&](int v) { return work.values[index] + offsets[v]; }, [](int) {});
      tile.write(work.part[0] + first, kPartWidth);
    }
  }

  Softmax merge(Work& work, int row, Softmax before, Softmax span) const {
    const float peak = before.peak > span.peak ? before.peak : span.peak;
    const Floats fade = exp(splat(before.peak - peak)), gain = exp(splat(span.peak - peak));
    for (int64_t at = 0; at < padded_; at += kLanes)
      store(work.sum[row] + at, fma(load(work.sum[row] + at), fade, load(work.part[row] + at) * gain));
    return {peak, before.total * fade[0] + span.total * gain[0]};
  }

  void attend_tile(Work& work, int64_t first_row, int rows) const {
    int64_t offsets[kTileRows];
    int32_t positions[kTileRows];
    Softmax softmax[kTileRows];
    for (int row = 0; row < rows; ++row) {
      const int64_t token = run_.first + (first_row + row) / group_;
      offsets[row] = (token * call_.heads + kv_head_ * group_ + (first_row + row) % group_) * call_.head_size;
      positions[row] = call_.positions[token];
      softmax[row] = {kLowest, 0};
      float rotated[kMaxHeadSize];
      rotate(call_.queries + offsets[row], token, rotated);
      set_input_row(work.queries, row, rotated, call_.head_size, padded_);
      std::memset(work.sum[row], 0, padded_ * sizeof(float));
    }
    const int end = last_position() / kBlock + 1;
    for (int first = larger(0, positions[0] - call_.window + 1) / kBlock, strips; first < end; first += strips) {
      strips = smaller(kSpanStrips - first % kSpanStrips, end - first);
      with_rows(rows, [&](auto height) { score<height.value>(work, first, strips, first_row == 0); });
      Softmax spans[kTileRows];
      for (int row = 0; row < rows; ++row)
        spans[row] = weigh(work, row, strips * kBlock, positions[row] - first * kBlock);
      with_rows(rows, [&](auto height) { mix<height.value>(work, strips); });
      for (int row = 0; row < rows; ++row) softmax[row] = merge(work, row, softmax[row], spans[row]);
    }
    for (int row = 0; row < rows; ++row) {
      float* to = call_.outputs + offsets[row];
      for (int64_t at = 0; at < call_.head_size; at += kLanes)
        store_first(to + at, call_.head_size - at, load(work.sum[row] + at) / softmax[row].total);
    }
  }

  const AttentionCall& call_;
  const Run run_;
  const int64_t kv_head_, group_, blocks_, padded_;
};

template <class Format>
void attend(const AttentionCall& call, int threads) {
  Run* runs = scratch<Run>(Scratch::kTiles, call.starts[call.sequences]);
  int64_t count = 0;
  for (int32_t sequence = 0; sequence < call.sequences; ++sequence) {
    for (int32_t token = call.starts[sequence], end = call.starts[sequence + 1]; token < end;) {
      const int32_t length = smaller(end - token, kBlock - call.positions[token] % kBlock);
      runs[count++] = {sequence, token, length};
      token += length;
    }
  }
  const auto head = [&](int64_t task) {
    return HeadAttention<Format>(call, runs[task / call.kv_heads], task % call.kv_heads);
  };
  parallel_for(threads, count * call.kv_heads, [&](int64_t task) { head(task).write(); });
  parallel_for(threads, count * call.kv_heads, [&](int64_t task) { head(task).attend(); });
}

}  // namespace
}  // namespace engine
