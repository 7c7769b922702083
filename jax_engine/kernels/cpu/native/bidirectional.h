// An encoder's attention, in which each token sees its whole sequence.
//
// A lane is a query, so no sum or maximum runs across lanes, and keys come in spans that are counted from the start of
// their sequence. A token's result thus depends only on its own sequence.
#pragma once

#include "tile.h"

namespace engine {
namespace {

// How the operands of the two products are kept: in 32-bit words, each of which holds kDepths terms of one sum.
struct FloatWords {
  static constexpr int kDepths = 1, kDegree = 7;  // of the series for a weight
  static ALWAYS_INLINE Floats across(const Floats (&terms)[kDepths]) { return terms[0]; }
  static ALWAYS_INLINE Floats along(const Floats (&terms)[kDepths]) { return terms[0]; }
  static ALWAYS_INLINE Floats multiply_add(Floats sum, const float* word, Floats words) {
    return accumulate(sum, *word, words);
  }
};

#ifdef __AVX512BF16__
struct RoundedWords {
  static constexpr int kDepths = 2, kDegree = 4;
  // Each word takes the same lane of both vectors.
  static ALWAYS_INLINE Floats across(const Floats (&terms)[kDepths]) {
    const Words order = Words(lane_numbers()) * 0x10001 + (kLanes << 16);
    return Floats(_mm512_permutexvar_epi16(__m512i(order), __m512i(along(terms))));
  }
  // Each word takes neighbouring lanes, as if the vectors lay end to end.
  static ALWAYS_INLINE Floats along(const Floats (&terms)[kDepths]) {
    return Floats(_mm512_cvtne2ps_pbh(terms[1], terms[0]));
  }
  static ALWAYS_INLINE Floats multiply_add(Floats sum, const float* word, Floats words) {
    return Bfloat16::multiply_add(reinterpret_cast<const uint16_t*>(word), words, sum);
  }
};
#else
using RoundedWords = FloatWords;  // Without the instructions, rounding would save nothing.
#endif

struct QueryRange {
  int32_t first_key, keys, first, count;
};

// One head of some consecutive queries of one sequence.
template <class Format>
class BidirectionalAttention {
  static constexpr int kDepths = Format::kDepths;
  static constexpr int kRows = kRegisters / 4, kVectors = 3;  // of a tile, whose rows are keys or features
  static constexpr int kGroup = kVectors * kLanes;            // the queries that share a tile
  static constexpr int kSpanKeys = 64;

 public:
  static constexpr int kMostQueries = 288 * kDepths;  // They share the work of copying the keys and values.

  BidirectionalAttention(const BidirectionalCall& call, QueryRange queries, int64_t head)
      : call_(call), own_(queries), head_(head), padded_(round_up(call.head_size, kBlock * kDepths)),
        states_(scratch<float>(Scratch::kQueries, ceil_divide(queries.count, kGroup) * state_floats())),
        keys_(scratch<float>(Scratch::kValues, 2 * kSpanKeys * padded_)), values_(keys_ + kSpanKeys * padded_) {}

  void run() const {
    for (int first = 0; first < own_.count; first += kLanes) start(first);
    for (int first_key = 0; first_key < own_.keys; first_key += kSpanKeys) {
      const int keys = smaller(kSpanKeys, own_.keys - first_key);
      copy_span(first_key, keys);
      for (int first = 0; first < own_.count; first += kGroup) {
        with_rows<kVectors>(ceil_divide(own_.count - first, kLanes),
                            [&](auto vectors) { add_span<vectors.value>(first, first_key, keys); });
      }
    }
    for (int first = 0; first < own_.count; first += kLanes) finish(first);
  }

 private:
  // The online softmax of a group of queries. Each of its rows has kGroup floats.
  struct State {
    float *queries, *sums;  // a row for each word of a query, and for each feature
    float *peaks, *totals;
  };

  int64_t state_floats() const { return (2 * padded_ + 2) * kGroup; }

  State state_of(int query) const {
    float* rows = states_ + query / kGroup * state_floats() + query % kGroup;
    return {rows, rows + padded_ * kGroup, rows + 2 * padded_ * kGroup, rows + (2 * padded_ + 1) * kGroup};
  }

  int64_t offset(int64_t token) const { return (token * call_.heads + head_) * call_.head_size; }

  // A thread's next task is usually the next head, whose rows lie too far apart for the processor to foresee them.
  void expect_next_head(const float* rows, int64_t token) const {
    if (head_ + 1 < call_.heads) fetch_to_read(rows + offset(token) + call_.head_size, call_.head_size);
  }

  // The same row of the span that will be copied next, which after the last is the next head's first.
  void expect_next_span(int first_key, int row) const {
    if (const int key = first_key + kSpanKeys + row; key < own_.keys) {
      fetch_to_read(call_.keys + offset(own_.first_key + key), call_.head_size);
      fetch_to_read(call_.values + offset(own_.first_key + key), call_.head_size);
    } else {
      expect_next_head(call_.keys, own_.first_key + row);
      expect_next_head(call_.values, own_.first_key + row);
    }
  }

  // One vector of a head's words, from the word `first`.
  ALWAYS_INLINE Floats words_of(const float* head, int64_t first, float scale = 1) const {
    Floats terms[kDepths];
    UNROLLED for (int part = 0; part < kDepths; ++part) {
      const int64_t at = first * kDepths + part * kLanes;
      terms[part] = load_first(head + at, call_.head_size - at) * scale;
    }
    return Format::along(terms);
  }

  // Starts one vector of queries. They are scaled so that a weight is a power of two.
  void start(int first) const {
    const State state = state_of(first);
    for (int64_t at = 0; at < padded_ / kDepths; at += kLanes) {
      Floats square[kLanes];
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
        const float* query = call_.queries + offset(own_.first + smaller(first + lane, own_.count - 1));
        square[lane] = words_of(query, at, call_.scale * 1.44269504f);
      }
      transpose(square);
      UNROLLED for (int row = 0; row < kLanes; ++row) store(state.queries + (at + row) * kGroup, square[row]);
    }
    for (int64_t row = 0; row < padded_; ++row) store(state.sums + row * kGroup, Floats{});
    store(state.peaks, splat(-kInfinity));
    store(state.totals, Floats{});
  }

  // In place, a head's rows would share a few cache sets. The last key fills its tile, which changes no maximum.
  void copy_span(int first_key, int keys) const {
    const auto from = [&](int key) { return offset(own_.first_key + first_key + smaller(key, keys - 1)); };
    const int64_t words = padded_ / kDepths;
    for (int key = 0; key < round_up(keys, kRows); ++key) {
      for (int64_t at = 0; at < words; at += kLanes)
        store(keys_ + key * words + at, words_of(call_.keys + from(key), at));
    }
    for (int key = 0; key < keys; key += kDepths) {
      for (int64_t at = 0; at < padded_; at += kLanes) {
        Floats terms[kDepths];
        UNROLLED for (int part = 0; part < kDepths; ++part)
          terms[part] = load_first(call_.values + from(key + part) + at, call_.head_size - at);
        store(values_ + key / kDepths * padded_ + at, Format::across(terms));
      }
    }
  }

  // Adds factors[row * row_stride + step * step_stride] times row `step` of `operands` to each row of the sums.
  template <int Vectors>
  static ALWAYS_INLINE void multiply(Floats (&sums)[kRows][Vectors], const float* factors, int64_t row_stride,
                                     int64_t step_stride, const float* operands, int64_t steps) {
    for (; steps > 0; --steps, factors += step_stride, operands += kGroup) {
      Floats loaded[Vectors];
      UNROLLED for (int v = 0; v < Vectors; ++v) loaded[v] = load(operands + v * kLanes);
      UNROLLED for (int row = 0; row < kRows; ++row) {
        UNROLLED for (int v = 0; v < Vectors; ++v) {
          sums[row][v] = Format::multiply_add(sums[row][v], factors + row * row_stride, loaded[v]);
          pin(sums[row][v]);
        }
      }
    }
  }

  template <int Vectors>
  __attribute__((noinline)) void add_span(int first_query, int first_key, int keys) const {
    const State state = state_of(first_query);
    const int64_t padded = padded_, words = padded_ / kDepths;
    alignas(kCacheLine) float weights[kSpanKeys * kGroup], peaks[kGroup], fades[kGroup];
    std::memcpy(peaks, state.peaks, Vectors * sizeof(Floats));
    for (int first = 0; first < keys; first += kRows) {
      for (int row = first; row < first + kRows; ++row) {  // Spread between the products, these stall nothing.
        if (first_query == 0 && row < keys) expect_next_span(first_key, row);
        if (first_key + keys == own_.keys && row < smaller(kGroup, own_.count - first_query)) {
          expect_next_head(call_.queries, own_.first + first_query + row);
          fetch_to_write(call_.outputs + offset(own_.first + first_query + row), call_.head_size);
        }
      }
      Floats scores[kRows][Vectors] = {};
      multiply(scores, keys_ + first * words, words, 1, state.queries, ceil_divide(call_.head_size, kDepths));
      UNROLLED for (int v = 0; v < Vectors; ++v) {
        Floats peak = load(peaks + v * kLanes);
        UNROLLED for (int row = 0; row < kRows; ++row) {
          store(weights + (first + row) * kGroup + v * kLanes, scores[row][v]);
          peak = maximum(peak, scores[row][v]);
        }
        store(peaks + v * kLanes, peak);
      }
    }
    for (int at = 0; at < Vectors * kLanes; at += kLanes) {
      // A key that only fills a word has no weight.
      for (int key = keys; key % kDepths; ++key) store(weights + key * kGroup + at, splat(-kInfinity));
      const Floats peak = load(peaks + at), fade = exp2<7>(load(state.peaks + at) - peak);
      Floats total = load(state.totals + at) * fade;
      for (int key = 0; key < keys; key += kDepths) {
        Floats terms[kDepths];
        UNROLLED for (int part = 0; part < kDepths; ++part) {
          terms[part] = exp2<Format::kDegree>(load(weights + (key + part) * kGroup + at) - peak);
          total += terms[part];
        }
        store(weights + key / kDepths * kGroup + at, Format::across(terms));
      }
      store(state.peaks + at, peak);
      store(state.totals + at, total);
      store(fades + at, fade);
    }
    for (int64_t first = 0; first < call_.head_size; first += kRows) {
      float* stored = state.sums + first * kGroup;
      Floats sums[kRows][Vectors];
      UNROLLED for (int row = 0; row < kRows; ++row) {
        UNROLLED for (int v = 0; v < Vectors; ++v)
          sums[row][v] = load(stored + row * kGroup + v * kLanes) * load(fades + v * kLanes);
      }
      multiply(sums, values_ + first, 1, padded, weights, ceil_divide(keys, kDepths));
      UNROLLED for (int row = 0; row < kRows; ++row) {
        UNROLLED for (int v = 0; v < Vectors; ++v) store(stored + row * kGroup + v * kLanes, sums[row][v]);
      }
    }
  }

  void finish(int first) const {
    const State state = state_of(first);
    const Floats share = 1 / load(state.totals);
    const Floats log_totals = fma(load(state.peaks), splat(0.693147181f), log(load(state.totals)));
    for (int lane = 0; call_.log_totals && lane < smaller(kLanes, own_.count - first); ++lane)
      call_.log_totals[int64_t(own_.first + first + lane) * call_.heads + head_] = log_totals[lane];
    for (int64_t at = 0; at < call_.head_size; at += kLanes) {
      Floats square[kLanes];
      UNROLLED for (int row = 0; row < kLanes; ++row) square[row] = load(state.sums + (at + row) * kGroup) * share;
      transpose(square);
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
        if (first + lane < own_.count)
          store_first(call_.outputs + offset(own_.first + first + lane) + at, call_.head_size - at, square[lane]);
      }
    }
  }

  const BidirectionalCall& call_;
  const QueryRange own_;
  const int64_t head_, padded_;
  float* const states_;
  float* const keys_;    // [kSpanKeys, padded / kDepths]
  float* const values_;  // [kSpanKeys / kDepths, padded]
};

template <class Attention>
void attend_ranges(const BidirectionalCall& call, int threads) {
  constexpr int kMost = Attention::kMostQueries;
  QueryRange* parts = scratch<QueryRange>(Scratch::kTiles, call.starts[call.sequences] / kMost + call.sequences);
  int64_t count = 0;
  for (int64_t sequence = 0; sequence < call.sequences; ++sequence) {
    const int32_t start = call.starts[sequence], end = call.starts[sequence + 1];
    const int32_t keys = call.live_keys ? call.live_keys : end - start;
    for (int32_t first = start; first < end; first += kMost)
      parts[count++] = {start, keys, first, int32_t(smaller(kMost, end - first))};
  }
  parallel_for(threads, count * call.heads,
               [&](int64_t task) { Attention(call, parts[task / call.heads], task % call.heads).run(); });
}

void attend_bidirectional(const BidirectionalCall& call, int threads) {
  if (call.rounds) return attend_ranges<BidirectionalAttention<RoundedWords>>(call, threads);
  attend_ranges<BidirectionalAttention<FloatWords>>(call, threads);
}

}  // namespace
}  // namespace engine
