// The recurrence of gated DeltaNet and Mamba-2. A slot of the pool is [heads, panels, key_size, kPanel].
//
// The columns of a head's state do not depend on each other. So a task is one panel of columns for all the tokens of
// one sequence, which gives even a single sequence many tasks, and a panel stays in the first-level cache. A lane is a
// column and each sum takes its rows in order, so the bits do not depend on chunks or threads.
#pragma once

#include "activation.h"
#include "states.h"
#include "tile.h"

namespace engine {
namespace {

// log(1 + exp(x)). The ratio makes up for what rounding 1 + small has lost.
ALWAYS_INLINE Floats softplus(Floats x) {
  const Floats small = exp(x > 0 ? -x : x), sum = 1 + small;
  return maximum(Floats{}, x) + (sum == 1 ? small : log(sum) * (small / (sum - 1)));
}

// One row of a panel.
struct PanelRow {
  Floats vectors[kPanelVectors];
};

// A token multiplies a head's state by `decay`, and then adds an update that is scaled by `gain`.
struct Gates {
  float decay, gain;
};

template <bool Delta>
class Recurrence {
 public:
  Recurrence(const RecurrenceCall& call, int threads)
      : call_(call), states_(call.states), threads_(threads), live_(states_.starts[states_.sequences]),
        panels_(ceil_divide(call.value_size, kPanel)), panel_floats_(call.key_size * kPanel),
        keys_and_queries_(scratch<float>(Scratch::kInputs, call.key_heads * live_ * 2 * call.key_size)),
        gates_(scratch<Gates>(Scratch::kBands, call.heads * live_)),
        sequences_(scratch<int32_t>(Scratch::kTiles, states_.sequences)) {
    for (int32_t sequence = 0; sequence < states_.sequences; ++sequence)
      if (states_.starts[sequence] < states_.starts[sequence + 1]) sequences_[sequence_count_++] = sequence;
  }

  void run() const {
    constexpr int64_t kTokens = kCacheLine / sizeof(Gates);
    parallel_for(threads_for(live_ * call_.key_heads * call_.key_size, threads_), ceil_divide(live_, kTokens),
                 [&](int64_t task) {
                   for (int64_t token = task * kTokens; token < smaller(live_, (task + 1) * kTokens); ++token) {
                     prepare_keys_and_queries(token);
                     prepare_gates(token);
                   }
                 });
    const int64_t tasks = sequence_count_ * call_.heads * panels_;
    const int threads = threads_for(live_ * states_.slot_floats, threads_);
    parallel_for(threads, tasks,
                 [&](int64_t task) { run_panel(panel_of(task), panel_of(task_after(task, tasks, threads))); });
  }

 private:
  struct Panel {
    int64_t sequence, head, column;
    int64_t offset;  // within a slot
  };

  Panel panel_of(int64_t task) const {
    const int64_t index = task % (call_.heads * panels_);
    return {sequences_[task / (call_.heads * panels_)], index / panels_, index % panels_ * kPanel,
            index * panel_floats_};
  }

  // The token's query follows its key, and the next token's key follows that.
  float* key_of(int64_t key_head, int64_t token) const {
    return keys_and_queries_ + (key_head * live_ + token) * 2 * call_.key_size;
  }

  void prepare_keys_and_queries(int64_t token) const {
    const int64_t size = call_.key_size;
    const auto prepare = [=](const float* from, float scale, float* to) {
      if (Delta) {
        Floats squares{};
        for (int64_t at = 0; at < size; at += kLanes) {
          const Floats values = load_first(from + at, size - at);
          squares = fma(values, values, squares);
        }
        scale /= __builtin_sqrtf(sum_lanes(squares) + 1e-6f);
      }
      for (int64_t at = 0; at < size; at += kLanes)
        store_first(to + at, size - at, load_first(from + at, size - at) * scale);
    };
    const float query_scale = Delta ? 1 / __builtin_sqrtf(size) : 1;
    for (int64_t key_head = 0; key_head < call_.key_heads; ++key_head) {
      const int64_t offset = (token * call_.key_heads + key_head) * size;
      prepare(call_.keys + offset, 1, key_of(key_head, token));
      prepare(call_.queries + offset, query_scale, key_of(key_head, token) + size);
    }
  }

  void prepare_gates(int64_t token) const {
    const int64_t heads = call_.heads;
    for (int64_t first = 0; first < heads; first += kLanes) {
      const auto read = [=](const float* from) { return load_first(from + first, heads - first); };
      const Floats interval = softplus(read(call_.steps + token * heads) + read(call_.step_bias));
      const Floats decay = exp(-exp(read(call_.log_decay)) * interval);
      const Floats gain = Delta ? sigmoid(read(call_.strengths + token * heads)) : interval;
      for (int lane = 0; lane < smaller(kLanes, heads - first); ++lane)
        gates_[(first + lane) * live_ + token] = {decay[lane], gain[lane]};
    }
  }

  // A token's pass reads the state where the last one left it, and writes it to the token's slot if it has one. So a
  // state is never copied, and a decoding step reads and writes the pool once.
  void run_panel(Panel panel, Panel next) const {
    const int64_t first = states_.starts[panel.sequence], end = states_.starts[panel.sequence + 1];
    const int64_t key_head = panel.head / (call_.heads / call_.key_heads);
    const int64_t size = call_.key_size, width = call_.value_size - panel.column;
    const int64_t stride = call_.heads * call_.value_size;
    float* unkept = scratch<float>(Scratch::kTask, panel_floats_);
    const float* state = state_before(states_, panel.sequence);
    if (!state) substitute_state(states_, panel.sequence, unkept, panel_floats_);
    state = state ? state + panel.offset : unkept;

    // The next task's state is fetched during this one's last pass. The delta rule's first pass does half of that.
    const float* coming = state_before(states_, next.sequence);
    coming = coming ? coming + next.offset : unkept;
    PanelRow recalled{};
    if (Delta) recalled = recall(state, key_of(key_head, first), coming);
    if (Delta) coming += panel_floats_ / 2;

    for (int64_t token = first; token < end; ++token) {
      const int64_t offset = token * stride + panel.head * call_.value_size + panel.column;
      const int64_t later = offset + smaller(2, end - 1 - token) * stride;
      fetch_to_read(call_.values + later, kPanel);
      fetch_to_write(call_.outputs + later, kPanel);
      const Gates gates = gates_[panel.head * live_ + token];
      PanelRow values, update;
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
        values.vectors[v] = load_first(call_.values + offset + v * kLanes, width - v * kLanes);
        const Floats error = Delta ? values.vectors[v] - gates.decay * recalled.vectors[v] : values.vectors[v];
        update.vectors[v] = gates.gain * error;
      }
      float* kept = state_after(states_, token);
      float* updated = kept ? kept + panel.offset : unkept;
      const float* key = key_of(key_head, token);
      PanelRow outputs;
      if (token + 1 < end) {
        advance<false>(state, updated, key, size, gates.decay, update, nullptr, outputs, recalled);
      } else {
        advance<true>(state, updated, key, size, gates.decay, update, coming, outputs, recalled);
      }
      state = updated;
      const bool spoilt = has_bad_write(states_, token);
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
        Floats output = outputs.vectors[v];
        if (!Delta) output = fma(splat(call_.skip[panel.head]), values.vectors[v], output);
        store_first(call_.outputs + offset + v * kLanes, width - v * kLanes, spoilt ? splat(kNotANumber) : output);
      }
    }
  }

  // The state's transpose times a key, summed exactly as `advance` sums it.
  __attribute__((noinline)) PanelRow recall(const float* state, const float* key, const float* coming) const {
    Floats sums[kPanelVectors] = {};
    for (int64_t row = 0, size = call_.key_size; row < size; ++row, state += kPanel) {
      prefetch<kSecondLevel>(coming, row * kCacheLine);
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
        sums[v] = fma(splat(key[row]), load(state + v * kLanes), sums[v]);
      }
    }
    return load<PanelRow>(sums);
  }

  // One token's pass over a panel. It updates the state, and multiplies the new state by the token's query. Unless the
  // token is the chunk's last, the delta rule also recalls the next token's key, which saves that token a pass.
  template <bool Last>
  static __attribute__((noinline)) void advance(const float* state, float* updated, const float* key, int64_t size,
                                                float decay, const PanelRow& update, const float* coming,
                                                PanelRow& outputs, PanelRow& recalled) {
    const float *query = key + size, *next_key = query + size;
    Floats updates[kPanelVectors], answers[kPanelVectors], recalls[kPanelVectors];
    UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
      updates[v] = update.vectors[v];
      answers[v] = recalls[v] = Floats{};
    }
#pragma GCC unroll 2
    for (int64_t row = 0; row < size; ++row, state += kPanel, updated += kPanel) {
      constexpr int kLines = !Last ? 0 : Delta ? 1 : 2;
      UNROLLED for (int line = 0; line < kLines; ++line) {
        prefetch<kSecondLevel>(coming, (row * kLines + line) * kCacheLine);
      }
      const Floats key_lanes = splat(key[row]), query_lanes = splat(query[row]);
      const Floats next_key_lanes = Delta && !Last ? splat(next_key[row]) : Floats{};
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
        const Floats value = fma(splat(decay), load(state + v * kLanes), key_lanes * updates[v]);
        store(updated + v * kLanes, value);
        answers[v] = fma(query_lanes, value, answers[v]);
        if (Delta && !Last) recalls[v] = fma(next_key_lanes, value, recalls[v]);
      }
    }
    UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
      outputs.vectors[v] = answers[v];
      recalled.vectors[v] = recalls[v];
    }
  }

  const RecurrenceCall& call_;
  const States& states_;
  const int threads_;
  const int64_t live_, panels_, panel_floats_;
  float* const keys_and_queries_;  // [key_heads, live, 2, key_size]
  Gates* const gates_;             // [heads, live]
  int32_t* const sequences_;       // those that have tokens
  int64_t sequence_count_ = 0;
};

void recur(const RecurrenceCall& call, int threads) {
  return call.strengths ? Recurrence<true>(call, threads).run() : Recurrence<false>(call, threads).run();
}

}  // namespace
}  // namespace engine
