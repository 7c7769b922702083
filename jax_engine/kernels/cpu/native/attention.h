// Paged attention, for prefill and decode in one batch.
//
// A task is one KV head of one run of tokens, and it goes through that run's spans in order. If that would be too much
// work for one thread, as for one long sequence, each span is first computed as a separate piece, and the head's task
// only merges the pieces. If there are still too few tasks or pieces for the threads, each is cut into slices of rows.
#pragma once

#include "span.h"

namespace engine {
namespace {

constexpr int64_t kMostSharedFloats = 16 << 20;
// Where very many query heads share a KV head, a run has fewer tokens, so that its rows stay in cache.
constexpr int64_t kMostRows = 256;

template <class Format>
class Attention {
  using Spans = Span<Format>;
  using Attender = SpanAttention<Format>;

 public:
  Attention(const AttentionCall& call, int threads)
      : call_(call), threads_(threads), width_(partial_width(call)),
        runs_(scratch<PlacedRun>(Scratch::kTiles, call.starts[call.sequences])) {
    const int64_t longest_run = larger(1, kMostRows / (call.heads / call.kv_heads));
    int64_t work = 0;
    for (int32_t sequence = 0; sequence < call.sequences; ++sequence) {
      const int32_t end = call.starts[sequence + 1];
      for (int32_t token = call.starts[sequence], length; token < end; token += length) {
        length = smaller(smaller(end - token, longest_run), kBlock - call.positions[token] % kBlock);
        // Held within the step, a horizon cannot lead past the sequence's pages.
        const int32_t last = token + length - 1;
        const int32_t horizon = smaller(larger(call.horizons[last], call.positions[last]), call.positions[end - 1]);
        runs_[count_] = {{sequence, token, length, horizon}, -1};
        most_rows_ = larger(most_rows_, rows_of(count_));
        work += length * spans_of(count_++) * call.kv_heads;
      }
    }
    int64_t floats = 0;
    for (int64_t run = 0; run < count_; ++run) {
      const int64_t spans = spans_of(run), own = spans * call.kv_heads * floats_of(run);
      const bool too_large = runs_[run].count * spans * kTasksPerThread * threads > work;
      if (too_large && threads > 1 && spans > 1 && floats + own <= kMostSharedFloats)
        runs_[run].shared = floats, floats += own, piece_count_ += spans * call.kv_heads;
    }
    shared_ = scratch<float>(Scratch::kInputs, floats);
    Piece* piece = pieces_ = scratch<Piece>(Scratch::kBands, piece_count_);
    for (int32_t task = 0; task < count_ * call.kv_heads; ++task) {
      if (!is_shared(task)) continue;
      const int first = Spans::first_of(head(task)), last = Spans::last_of(head(task));
      for (int span = first; span <= last; ++span) *piece++ = {task, span};
    }
  }

  void run() const {
    const int64_t tasks = count_ * call_.kv_heads;
    if (call_.keys) {
      const int64_t floats = call_.starts[call_.sequences] * call_.kv_heads * call_.head_size;
      const int threads = threads_for(floats * 4, threads_);
      parallel_for(threads, tasks, [&](int64_t task) {
        head(task_after(task, tasks, threads)).expect();
        head(task).write();
      });
    }
    const auto task_of_piece = [&](int32_t index) { return pieces_[index].task; };
    in_slices(piece_count_, task_of_piece, [&](int32_t index, RowRange rows) {
      const Piece piece = pieces_[index], next = pieces_[task_after(index, piece_count_, threads_)];
      const Head<Format> own = head(piece.task);
      Attender(own, rows).attend({own, piece.span}, {head(next.task), next.span}, shared_partials(piece, rows));
    });
    const auto itself = [](int32_t task) { return task; };
    in_slices(tasks, itself, [&](int32_t task, RowRange rows) {
      is_shared(task) ? gather(task, rows) : attend(task, rows);
    });
  }

 private:
  struct PlacedRun : Run {
    int32_t shared;  // The offset of its spans' results in `shared_` if they are separate pieces, or else -1.
  };

  struct Piece {
    int32_t task, span;
  };

  int32_t run_of(int32_t task) const { return task / int32_t(call_.kv_heads); }
  Head<Format> head(int32_t task) const { return {call_, runs_[run_of(task)], task % int32_t(call_.kv_heads)}; }
  bool is_shared(int32_t task) const { return runs_[run_of(task)].shared >= 0; }
  int32_t rows_of(int64_t run) const { return runs_[run].count * int32_t(call_.heads) / int32_t(call_.kv_heads); }
  int64_t floats_of(int64_t run) const { return rows_of(run) * width_; }

  int64_t spans_of(int64_t run) const {
    const Head<Format> any{call_, runs_[run], 0};
    return Spans::last_of(any) - Spans::first_of(any) + 1;
  }

  // Calls body(index, rows) for slices of the rows of task_of(index), for each index below `count`. Every slice reads
  // all the keys, so there are only as many as would otherwise leave threads idle.
  template <class TaskOf, class Body>
  void in_slices(int32_t count, TaskOf task_of, Body body) const {
    if (count == 0) return;
    const int32_t slices = smaller(larger(threads_ / count, 1), most_rows_);
    parallel_for(threads_, count * slices, [&](int32_t part) {
      const int32_t index = part / slices, slice = part % slices, rows = rows_of(run_of(task_of(index)));
      const int32_t first = rows * slice / slices, end = rows * (slice + 1) / slices;
      if (first < end) body(index, RowRange{first, end - first});
    });
  }

  float* shared_partials(Piece piece, RowRange rows) const {
    const int64_t run = run_of(piece.task);
    const Head<Format> own = head(piece.task);
    const int64_t index = own.kv_head * spans_of(run) + piece.span - Spans::first_of(own);
    return shared_ + runs_[run].shared + index * floats_of(run) + rows.first * width_;
  }

  void attend(int32_t task, RowRange rows) const {
    const int32_t following = task_after(task, count_ * call_.kv_heads, threads_);
    const Head<Format> own = head(task), next = head(following);
    float* sums = scratch<float>(Scratch::kPartials, 2 * rows.count * width_);
    float* partials = sums + rows.count * width_;
    Attender attender(own, rows);
    const int64_t group = call_.heads / call_.kv_heads;
    for (int token = 0; following != task && token < next.run.count; ++token) {
      const int64_t row = Attender::row_index(next, 0) + token * call_.heads;
      fetch_to_read(call_.queries + row * call_.head_size, group * call_.head_size);
      fetch_to_write(call_.outputs + row * call_.value_size, group * call_.value_size);
    }
    const int first = Spans::first_of(own), last = Spans::last_of(own);
    Spans span(own, first);
    for (int index = first; index <= last; ++index) {
      // With no task to follow, it prefetches the last span again, which is in the cache.
      const Spans coming =
          index < last ? Spans(own, index + 1) : Spans(next, following == task ? last : Spans::first_of(next));
      attender.attend(span, coming, index == first ? sums : partials);
      if (index > first) merge(rows.count, sums, partials);
      span = coming;
    }
    finish(task, rows, sums);
  }

  void gather(int32_t task, RowRange rows) const {
    const int first = Spans::first_of(head(task)), last = Spans::last_of(head(task));
    float* sums = shared_partials({task, first}, rows);
    for (int span = 1; span <= last - first; ++span) merge(rows.count, sums, sums + span * floats_of(run_of(task)));
    finish(task, rows, sums);
  }

  void merge(int rows, float* sums, const float* partials) const {
    const int64_t padded = width_ - kBlock;
    for (int row = rows; row > 0; --row, sums += width_, partials += width_) {
      const Softmax before = load<Softmax>(sums + padded), span = load<Softmax>(partials + padded);
      const float peak = maximum(before.peak, span.peak);
      const Floats factors = Attender::weight(call_, Floats{before.peak - peak, span.peak - peak});
      const Floats fade = splat(factors[0]), gain = splat(factors[1]);
      for (int64_t at = first_value_block(call_) * kBlock; at < padded; at += kLanes)
        store(sums + at, fma(load(sums + at), fade, load(partials + at) * gain));
      store(sums + padded, Softmax{peak, before.total * fade[0] + span.total * gain[0]});
    }
  }

  void finish(int32_t task, RowRange rows, const float* sums) const {
    const Head<Format> own = head(task);
    for (int row = rows.first; row < rows.first + rows.count; ++row, sums += width_) {
      const int64_t index = Attender::row_index(own, row), size = call_.value_size;
      Softmax softmax = load<Softmax>(sums + width_ - kBlock);
      // `exp` saturates, so a sink far above the peak leaves the total finite and the output zero.
      if (call_.sinks) softmax.total += exp(splat(call_.sinks[index % call_.heads] - softmax.peak * call_.scale))[0];
      const float share = operand_unit(call_.pool_type) / softmax.total;
      const float* from = sums + call_.head_size - size;
      float* to = call_.outputs + index * size;
      for (int64_t at = 0; at < size; at += kLanes) store_first(to + at, size - at, load(from + at) * share);
    }
  }

  const AttentionCall& call_;
  const int threads_;
  const int64_t width_;
  PlacedRun* const runs_;
  int64_t count_ = 0, piece_count_ = 0;
  int32_t most_rows_ = 0;  // of one KV head in any run
  Piece* pieces_;
  float* shared_;
};

}  // namespace
}  // namespace engine
