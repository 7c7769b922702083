// The residual addition and the RMS norm after it.
#pragma once

#include "calls.h"
#include "vectors.h"

namespace engine {
namespace {

void norm_row(const NormCall& call, int64_t row) {
  const int64_t width = call.width, offset = row * width;
  const float* x = call.inputs + offset;
  if (call.update) {
    for (int64_t at = 0; at < width; at += kLanes) {
      const Floats sum = load_first(x + at, width - at) + load_first(call.update + offset + at, width - at);
      store_first(call.updated + offset + at, width - at, sum);
    }
    x = call.updated + offset;
  }
  Floats squares{};
  for (int64_t at = 0; at < width; at += kLanes) {
    const Floats value = load_first(x + at, width - at);
    squares = fma(value, value, squares);
  }
  const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / width + call.epsilon);
  for (int64_t at = 0; at < width; at += kLanes) {
    const Floats value = load_first(x + at, width - at) * scale * load_first(call.weight + at, width - at);
    store_first(call.normed + offset + at, width - at, value);
  }
}

void norm(const NormCall& call, int threads) {
  const int64_t rows_per_task = ceil_divide(8192, call.width);
  parallel_for(threads, ceil_divide(call.rows, rows_per_task), [&](int64_t task) {
    for (int64_t row = task * rows_per_task; row < smaller(call.rows, (task + 1) * rows_per_task); ++row)
      norm_row(call, row);
  });
}

}  // namespace
}  // namespace engine
