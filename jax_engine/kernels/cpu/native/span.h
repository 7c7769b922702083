// The attention of a run's queries to one span of positions.
//
// Spans lie at fixed absolute positions, and are merged in order. So a token's result does not depend on which other
// tokens share its tile, on which thread takes a span, or on the step in which its keys were written.
#pragma once

#include "pages.h"

namespace engine {
namespace {

constexpr int kSpanStrips = 16, kSpan = kSpanStrips * kBlock;
// The running maximum starts here. It is finite, so that merging a fully masked span gives no NaN and changes nothing.
constexpr float kLowest = -1e38f;

// The largest heads take shorter spans, so that this span and the next fit the second-level cache together.
inline int strips_per_span(const AttentionCall& call) { return call.head_size > 256 ? kSpanStrips / 2 : kSpanStrips; }

// The strips of one span that a run can see.
template <class Format>
struct Span {
  int first = 0, count = 0;
  const typename Format::Stored* strips[kSpanStrips];
  const uint16_t* scales[kHasCodes<Format> ? kSpanStrips : 1];  // only for int8

  static int first_strip(const Head<Format>& head) {
    return larger(0, head.position(0) - head.call.window + 1) / kBlock;
  }
  static int first_of(const Head<Format>& head) { return first_strip(head) / strips_per_span(head.call); }
  static int last_of(const Head<Format>& head) { return head.last_strip() / strips_per_span(head.call); }

  Span() = default;
  Span(const Head<Format>& head, int index)
      : first(larger(index * strips_per_span(head.call), first_strip(head))),
        count(smaller((index + 1) * strips_per_span(head.call), head.last_strip() + 1) - first) {
    for (int i = 0; i < count; ++i) {
      const int64_t number = head.strip_number(first + i);
      strips[i] = head.strip_at(number);
      if constexpr (kHasCodes<Format>) scales[i] = head.call.scales ? head.scales_at(number) : nullptr;
    }
  }
};

// A row's partial result is its weighted sum of values, padded to whole blocks, then a block that starts with this.
struct Softmax {
  float peak;   // the largest score
  float total;  // the sum of the weights
};

inline int64_t partial_width(const AttentionCall& call) { return round_up(call.head_size, kBlock) + kBlock; }

// Some of one KV head's rows in a run. A row is a (token, query head).
struct RowRange {
  int32_t first, count;
};

template <class Format>
class SpanAttention {
  using Input = typename Format::Input;
  using Stored = typename Format::Stored;

 public:
  SpanAttention(const Head<Format>& head, RowRange rows)
      : head_(head), call_(head.call), group_(call_.heads / call_.kv_heads), first_row_(rows.first), rows_(rows.count),
        tiles_(ceil_divide(rows_, kTileRows)), blocks_(head.blocks()), padded_(blocks_ * kBlock),
        work_(*scratch<Work>(Scratch::kTask, 1)),
        queries_(scratch<Input>(Scratch::kQueries, tiles_ * blocks_ * kTileArea)) {
    Input* tile = queries_;
    share_evenly(rows_, tiles_, [&](int first, int count) {
      for (int row = 0; row < count; ++row) {
        const int token = token_of(first + row);
        float rotated[kMaxHeadSize];
        head.rotate(call_.queries + row_index(head, first_row_ + first + row) * call_.head_size, token, rotated);
        if constexpr (kHasCodes<Format>) {
          const float factor = head.query_factor(token);
          for (int64_t at = 0; at < call_.head_size; at += kLanes)
            store(rotated + at, load_first(rotated + at, call_.head_size - at) * factor);
        }
        set_input_row(tile, row, rotated, call_.head_size, padded_);
      }
      tile += blocks_ * kTileArea;
    });
  }

  // A row's index among all rows of the queries and of the outputs.
  static int64_t row_index(const Head<Format>& head, uint32_t row) {
    const uint32_t group = uint32_t(head.call.heads) / uint32_t(head.call.kv_heads);
    const int64_t token = head.run.first + row / group;
    return token * head.call.heads + head.kv_head * group + row % group;
  }

  // Writes each row's partial result for `span`. Meanwhile it prefetches `next`, whose pages may lie anywhere.
  void attend(const Span<Format>& span, const Span<Format>& next, float* partials) {
    if (call_.latent) {
      transpose_keys(span);
    } else {
      for (int i = 0; i < span.count; ++i) work_.values[i] = span.strips[i] + blocks_ * kBlockArea;
    }
    if (span.first + span.count > head_.last_strip()) {
      head_.mask_last_values(work_.values[span.count - 1], work_.last_values);
      work_.values[span.count - 1] = work_.last_values;
    }
    if (has_scales()) read_scales(span, next);
    Fetcher fetcher{next.strips, next.strips + next.count, ceil_divide(head_.strip_blocks() * kBlockArea, kFetched)};
    const Input* queries = queries_;
    const int64_t width = partial_width(call_);
    share_evenly(rows_, tiles_, [&](int first, int count) {
      with_tile(count, [&](auto format, auto rows) { score<decltype(format), rows.value>(queries, span, fetcher); });
      Softmax softmax[kTileRows];
      for (int row = 0; row < count; ++row) softmax[row] = weigh(row, token_of(first + row), span);
      with_tile(count, [&](auto format, auto rows) {
        mix<decltype(format), rows.value>(span.count, fetcher, partials + first * width);
      });
      for (int row = 0; row < count; ++row) store(partials + (first + row) * width + padded_, softmax[row]);
      queries += blocks_ * kTileArea;
    });
    while (const Stored* rest = fetcher.take()) fetch_to_read(rest, kFetched);
  }

  // Returns exp(scale * excess), where `excess` is a score less the peak. A narrower pool gets a shorter series, since
  // its rounding would lose the later terms.
  static ALWAYS_INLINE Floats weight(const AttentionCall& call, Floats excess) {
    return exp2<sizeof(Stored) < 4 ? 4 : 7>(excess * (call.scale * 1.44269504f));
  }

 private:
  struct Work {
    float scores[kTileRows][kSpan + kBlock];  // Rows a power of two apart would share cache sets.
    Input weights[kSpanStrips * kTileArea];
    Stored last_values[kMaxHeadSize / kBlock * kBlockArea];
    const Stored* values[kSpanStrips];
    alignas(kCacheLine) float key_scales[kSpan], value_scales[kSpan];
  };

  int token_of(int row) const { return (first_row_ + row) / group_; }
  bool has_scales() const { return kHasCodes<Format> && call_.scales; }

  // The slots after the run's horizon may hold any bits. Their scores are hidden, and their values get a scale of zero.
  void read_scales(const Span<Format>& span, const Span<Format>& next) {
    const int written = head_.run.horizon + 1 - span.first * kBlock;
    for (int at = 0; at < span.count * kBlock; at += kLanes) {
      const uint16_t* scales = span.scales[at / kBlock] + at % kBlock;
      store(work_.key_scales + at, widen_bfloat16(scales));
      store(work_.value_scales + at, at + lane_numbers() < written ? widen_bfloat16(scales + kBlock) : Floats{});
    }
    for (int i = 0; i < next.count; ++i) fetch_to_read(next.scales[i], 2 * kBlock);
  }

  // Calls body(format, rows), where both are known to the compiler.
  template <class Body>
  ALWAYS_INLINE void with_tile(int count, Body body) const {
    with_operands<Format>(call_.pool_type, [&](auto format) {
      with_rows(count, [&](auto rows) { body(format, rows); });
    });
  }

  // Makes the values of latent attention. All of a token's heads share them, so this costs little beside the products.
  void transpose_keys(const Span<Format>& span) {
    Stored* values = scratch<Stored>(Scratch::kValues, span.count * blocks_ * kBlockArea);
    for (int i = 0; i < span.count; ++i, values += blocks_ * kBlockArea) {
      for (int64_t block = first_value_block(call_); block < blocks_; ++block)
        transpose_block(span.strips[i] + block * kBlockArea, values + block * kBlockArea);
      work_.values[i] = values;
    }
  }

  // The most that a tile reads for one block of depths. The next span is prefetched no faster than this one is read, so
  // that memory is busy during both products.
  static constexpr int kFetchedBlocks = ceil_divide(2 * kLanes, kBlock), kFetched = kFetchedBlocks * kBlockArea;

  // Gives the next addresses to prefetch, kFetched elements at a time.
  struct Fetcher {
    const Stored* const* strip;
    const Stored* const* end;
    int64_t parts, part = 0;

    ALWAYS_INLINE const Stored* take() {
      if (part == parts) ++strip, part = 0;
      return strip == end ? nullptr : *strip + part++ * kFetched;
    }
  };

  template <class AnyTile, class Columns>
  static ALWAYS_INLINE void add(AnyTile& tile, const Input* inputs, Columns columns, Fetcher& fetcher) {
    const Stored* coming = fetcher.take();
    if constexpr (kHasCodes<Format>) {
      // A line holds four depths of a block. Unrolling further would slow the build for each kind of code.
#pragma GCC unroll 1
      for (int first = 0; first < kBlock; first += 4) {
        UNROLLED for (int at = 0; at < kFetched; at += kBlockArea) {
          if (coming) prefetch<kSecondLevel>(coming + first * kBlock + at);
        }
        for (int depth = first; depth < first + 4; depth += 2) {
          tile.step(inputs, columns, depth);
          tile.step(inputs, columns, depth + 1);
        }
      }
    } else {
      tile.add(inputs, columns, [=](int offset) {
        UNROLLED for (int line = 0; line < kFetchedBlocks; ++line) {
          if (coming) prefetch<kSecondLevel>(coming + kFetchedBlocks * offset, line * kCacheLine);
        }
      });
    }
  }

  template <class Operands, int Rows>
  __attribute__((noinline)) void score(const Input* queries, const Span<Format>& span, Fetcher& shared) {
    Fetcher fetcher = shared;
    for (int first = 0; first < span.count * kBlock; first += 2 * kLanes) {
      const Stored* keys[2];
      UNROLLED for (int v = 0; v < 2; ++v) {
        const int column = first + v * kLanes;
        keys[v] = span.strips[smaller(column / kBlock, span.count - 1)] + column % kBlock * Format::kDepths;
      }
      Tile<Operands, Rows, 2> tile;
      for (int64_t block = 0; block < blocks_; ++block)
        add(tile, queries + block * kTileArea, [&](int v) { return keys[v] + block * kBlockArea; }, fetcher);
      tile.write(work_.scores[0] + first, kSpan + kBlock);
    }
    shared = fetcher;
  }

  // Turns the scores that a row of this token sees into weights, and the rest into zeros.
  Softmax weigh(int row, int token, const Span<Format>& span) {
    const int columns = span.count * kBlock;
    float* scores = work_.scores[row];
    const bool is_scaled = has_scales();
    for (int at = 0; is_scaled && at < columns; at += kLanes)
      store(scores + at, load(scores + at) * load(work_.key_scales + at));
    // The row sees `window` columns, which end with column `last`.
    const int32_t last = head_.horizon(token) - span.first * kBlock;
    const uint32_t window = uint32_t(call_.window) + (head_.horizon(token) - head_.position(token));
    const auto hide = [=](int at) {
      const Words distance = Words(last - at - lane_numbers());  // For a later column it wraps, past any window.
      store(scores + at, distance < window ? load(scores + at) : splat(-kInfinity));
    };
    for (int at = 0; at < columns && at <= int64_t(last) - window; at += kLanes) hide(at);
    for (int at = columns - kLanes; at >= 0 && at + kLanes > last; at -= kLanes) hide(at);
    Floats peaks = splat(kLowest), totals{};
    for (int at = 0; at < columns; at += kLanes) peaks = maximum(peaks, load(scores + at));
    const float peak = max_lane(peaks);
    const AttentionCall call = call_;
    Input* weights = work_.weights + index_in_inputs(row, 0);
    for (int first = 0; first < columns; first += kBlock, weights += kTileArea) {
      UNROLLED for (int lane = 0; lane < kBlock; lane += kLanes) {
        const Floats each = weight(call, load(scores + first + lane) - peak);
        narrow(weights + lane, is_scaled ? each * load(work_.value_scales + first + lane) : each);
        totals += each;
      }
    }
    return {peak, sum_lanes(totals)};
  }

  template <class Operands, int Rows>
  __attribute__((noinline)) void mix(int strips, Fetcher& shared, float* partials) {
    Fetcher fetcher = shared;
    for (int64_t first = first_value_block(call_) * kBlock; first < padded_; first += 2 * kLanes) {
      int64_t offsets[2];
      UNROLLED for (int v = 0; v < 2; ++v) {
        const int64_t column = smaller(first + v * kLanes, padded_ - kLanes);
        offsets[v] = column / kBlock * kBlockArea + column % kBlock * Format::kDepths;
      }
      Tile<Operands, Rows, 2> tile;
      for (int index = 0; index < strips; ++index) {
        const Stored* values = work_.values[index];
        add(tile, work_.weights + index * kTileArea, [&](int v) { return values + offsets[v]; }, fetcher);
      }
      tile.write(partials + first, padded_ + kBlock);
    }
    shared = fetcher;
  }

  const Head<Format>& head_;
  const AttentionCall& call_;
  const int32_t group_, first_row_, rows_;
  const int64_t tiles_, blocks_, padded_;
  Work& work_;
  Input* const queries_;
};

}  // namespace
}  // namespace engine
