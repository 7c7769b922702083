// A mixture's choice of experts, the sorting of those choices, and the sum of the experts' outputs.
#pragma once

#include "activation.h"

namespace engine {
namespace {

// Finds the `top` largest scores in falling order, the first on a tie. The indices are distinct even if a score is NaN.
void find_top(const float* scores, int64_t count, int64_t top, int32_t* indices, float* largest) {
  for (int32_t index = 0; index < count; ++index) {
    int64_t place = smaller(index, top);
    for (; place > 0 && scores[index] > largest[place - 1]; --place)
      if (place < top) indices[place] = indices[place - 1], largest[place] = largest[place - 1];
    if (place < top) indices[place] = index, largest[place] = scores[index];
  }
}

bool all_finite(const float* values, int64_t count) {
  Floats zeros{};
  for (int64_t at = 0; at < count; at += kLanes) zeros += load_first(values + at, count - at) * 0;
  return !any(zeros != 0);
}

// Gives minus infinity to the experts outside the groups whose best two scores have the largest sums.
void keep_top_groups(const RouteCall& call, float* scores) {
  const int64_t size = call.experts / call.groups;
  float* sums = scratch<float>(Scratch::kPartials, call.groups + call.top_groups);
  int32_t* top_groups = scratch<int32_t>(Scratch::kQueries, call.top_groups);
  for (int64_t group = 0; group < call.groups; ++group) {
    int32_t experts[2];
    float best[2] = {};
    find_top(scores + group * size, size, 2, experts, best);
    sums[group] = best[0] + best[1];
  }
  find_top(sums, call.groups, call.top_groups, top_groups, sums + call.groups);
  for (int64_t group = 0; group < call.groups; ++group) {
    bool kept = false;
    for (int64_t place = 0; place < call.top_groups; ++place) kept |= top_groups[place] == group;
    for (int64_t expert = 0; !kept && expert < size; ++expert) scores[group * size + expert] = -kInfinity;
  }
}

void route_by_sigmoid(const RouteCall& call, const float* logits, int32_t* choices, float* weights) {
  const int64_t experts = call.experts, padded = round_up(experts, kLanes);
  float* sigmoids = scratch<float>(Scratch::kTask, 2 * padded);
  float* scores = sigmoids + padded;
  for (int64_t at = 0; at < experts; at += kLanes) {
    const Floats values = sigmoid(load_first(logits + at, experts - at));
    store(sigmoids + at, values);
    store(scores + at, values + load_first(call.bias + at, experts - at));
  }
  if (call.top_groups < call.groups) keep_top_groups(call, scores);
  find_top(scores, experts, call.top, choices, weights);
  float total = 1e-20f;  // Every sigmoid may underflow.
  for (int64_t place = 0; place < call.top; ++place) total += sigmoids[choices[place]];
  const float divisor = !all_finite(logits, experts) ? kNotANumber : call.renormalized ? total : 1;
  for (int64_t place = 0; place < call.top; ++place) weights[place] = sigmoids[choices[place]] / divisor;
}

void route_by_softmax(const RouteCall& call, const float* logits, int32_t* choices, float* weights) {
  find_top(logits, call.experts, call.top, choices, weights);
  const float best = weights[0];
  const auto exponentials = [=](const float* from, int64_t count) {
    return exp(load_first(from, count, -kInfinity) - best);
  };
  const float* counted = call.renormalized ? weights : logits;
  const int64_t count = call.renormalized ? call.top : call.experts;
  Floats totals{};
  for (int64_t at = 0; at < count; at += kLanes) totals += exponentials(counted + at, count - at);
  const float total = all_finite(logits, call.experts) ? sum_lanes(totals) : kNotANumber;
  for (int64_t at = 0; at < call.top; at += kLanes)
    store_first(weights + at, call.top - at, exponentials(weights + at, call.top - at) / total);
}

void route(const RouteCall& call, int threads) {
  threads = threads_for(call.tokens * call.experts * call.top, threads);
  const auto route_token = call.bias ? route_by_sigmoid : route_by_softmax;
  const int64_t tokens_per_task = ceil_divide(kCacheLine / sizeof(float), call.top);
  parallel_for(threads, ceil_divide(call.tokens, tokens_per_task), [&](int64_t task) {
    for (int64_t token = task * tokens_per_task; token < smaller(call.tokens, (task + 1) * tokens_per_task); ++token)
      route_token(call, call.logits + token * call.experts, call.choices + token * call.top,
                  call.weights + token * call.top);
  });
}

// A counting sort. Rows that are not served go to an extra bucket after the last expert. Padding rows come last
// as it is, so they skip the sort.
void sort_by_expert(const SortCall& call, int) {
  int32_t* places = scratch<int32_t>(Scratch::kTask, call.experts + 1);
  const auto key = [&](int64_t row) { return call.served[row] ? call.choices[row] : call.experts; };
  std::memset(places, 0, (call.experts + 1) * sizeof(int32_t));
  const int64_t live = smaller(call.live_rows, call.rows);
  for (int64_t row = 0; row < live; ++row) {
    call.served[row] = uint32_t(call.choices[row]) < call.experts;
    ++places[key(row)];
  }
  std::memcpy(call.counts, places, call.experts * sizeof(int32_t));
  for (int32_t expert = 0, end = 0; expert <= call.experts; ++expert) end += places[expert], places[expert] = end;
  for (int64_t row = live - 1; row >= 0; --row) call.sorted[--places[key(row)]] = row;
  for (int64_t row = live; row < call.rows; ++row) call.sorted[row] = row;
  std::memset(call.served + live, false, call.rows - live);
}

void combine(const CombineCall& call, int threads) {
  parallel_for(threads_for(call.tokens * call.top * call.width / 4, threads), call.tokens, [&](int64_t token) {
    const int64_t width = call.width;
    float* sums = call.sums + token * width;
    for (int64_t choice = 0, row = token * call.top; choice < call.top; ++choice, ++row) {
      const Floats weight = splat(call.served[row] ? call.weights[row] : kNotANumber);
      const float* output = call.outputs + row * width;
      for_vectors(width, [&](int64_t at, int64_t count) {
        prefetch(output + at, 2048);
        const Floats before = choice ? load_first(sums + at, count) : Floats{};
        store_first(sums + at, count, fma(load_first(output + at, count), weight, before));
      });
    }
  });
}

}  // namespace
}  // namespace engine
