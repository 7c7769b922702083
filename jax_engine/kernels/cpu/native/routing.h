// A mixture's choice of experts, the sorting of those choices, and the sum of the experts' outputs.
#pragma once

#include "calls.h"
#include "vectors.h"

namespace engine {
namespace {

constexpr float kNotANumber = __builtin_nanf("");

void route_token(const RouteCall& call, int64_t token) {
  const float* logits = call.logits + token * call.experts;
  int32_t* choices = call.choices + token * call.top;
  float* weights = call.weights + token * call.top;
  bool finite = true;
  for (int32_t expert = 0; expert < call.experts; ++expert) {
    finite &= logits[expert] - logits[expert] == 0;
    int64_t place = smaller(expert, call.top);
    for (; place > 0 && logits[expert] > weights[place - 1]; --place)
      if (place < call.top) choices[place] = choices[place - 1], weights[place] = weights[place - 1];
    if (place < call.top) choices[place] = expert, weights[place] = logits[expert];
  }
  const float best = weights[0];
  const auto exponentials = [=](const float* from, int64_t count) {
    return exp(load_first(from, count, -kInfinity) - best);
  };
  const float* counted = call.renormalized ? weights : logits;
  const int64_t count = call.renormalized ? call.top : call.experts;
  Floats totals{};
  for (int64_t at = 0; at < count; at += kLanes) totals += exponentials(counted + at, count - at);
  const float total = finite ? sum_lanes(totals) : kNotANumber;
  for (int64_t at = 0; at < call.top; at += kLanes)
    store_first(weights + at, call.top - at, exponentials(weights + at, call.top - at) / total);
}

void route(const RouteCall& call, int threads) {
  threads = threads_for(call.tokens * call.experts * call.top, threads);
  parallel_for(threads, ceil_divide(call.tokens, kBlock), [&](int64_t task) {
    for (int64_t token = task * kBlock; token < smaller(call.tokens, (task + 1) * kBlock); ++token)
      route_token(call, token);
  });
}

// A counting sort. The rows that are not served count as one more expert's.
void sort_by_expert(const SortCall& call, int) {
  int32_t* places = scratch<int32_t>(Scratch::kTask, call.experts + 1);
  const auto key = [&](int64_t row) { return call.served[row] ? call.choices[row] : call.experts; };
  std::memset(places, 0, (call.experts + 1) * sizeof(int32_t));
  for (int64_t row = 0; row < call.rows; ++row) {
    call.served[row] = row < call.live_rows && uint32_t(call.choices[row]) < call.experts;
    ++places[key(row)];
  }
  std::memcpy(call.counts, places, call.experts * sizeof(int32_t));
  for (int32_t expert = 0, end = 0; expert <= call.experts; ++expert) end += places[expert], places[expert] = end;
  for (int64_t row = call.rows - 1; row >= 0; --row) call.sorted[--places[key(row)]] = row;
}

void combine(const CombineCall& call, int threads) {
  parallel_for(threads_for(call.tokens * call.top * call.width / 4, threads), call.tokens, [&](int64_t token) {
    const int64_t width = call.width;
    float* sums = call.sums + token * width;
    for (int64_t choice = 0, row = token * call.top; choice < call.top; ++choice, ++row) {
      const Floats weight = splat(call.served[row] ? call.weights[row] : kNotANumber);
      const float* output = call.outputs + row * width;
      for (int64_t at = 0; at < width; at += kLanes) {
        prefetch(output + at, 2048);
        const Floats before = choice ? load_first(sums + at, width - at) : Floats{};
        store_first(sums + at, width - at, fma(load_first(output + at, width - at), weight, before));
      }
    }
  });
}

}  // namespace
}  // namespace engine
