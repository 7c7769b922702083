// The residual addition and the RMS norm or layer norm after it, and the gated RMS norm.
#pragma once

#include "activation.h"

namespace engine {
namespace {

// It takes a copy of the call, whose fields the compiler would otherwise read again after each store.
void norm_row(const NormCall call, int64_t row) {
  const int64_t width = call.width, offset = row * width;
  const float* x = call.inputs + offset;
  if (call.update) {
    for_vectors(width, [&](int64_t at, int64_t count) {
      const Floats update = load_first(call.update + offset + at, count);
      store_first(call.updated + offset + at, count, fma(update, splat(call.update_scale), load_first(x + at, count)));
    });
    x = call.updated + offset;
  }
  Floats sums{}, squares{};
  if (call.centred) for_vectors(width, [&](int64_t at, int64_t count) { sums += load_first(x + at, count); });
  const float mean = sum_lanes(sums) / width;
  for_vectors(width, [&](int64_t at, int64_t count) {
    const Floats value = load_first(x + at, count, mean) - mean;
    squares = fma(value, value, squares);
  });
  const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / width + call.epsilon);
  for_vectors(width, [&](int64_t at, int64_t count) {
    const Floats gain = load_first(call.weight + at, count) + call.weight_offset;
    const Floats value = (load_first(x + at, count) - mean) * scale * gain;
    store_first(call.normed + offset + at, count, call.bias ? value + load_first(call.bias + at, count) : value);
  });
}

void norm(const NormCall& call, int threads) {
  const int64_t rows_per_task = ceil_divide(2048, call.width);
  parallel_for(threads_for(call.rows * call.width, threads), ceil_divide(call.rows, rows_per_task), [&](int64_t task) {
    for (int64_t row = task * rows_per_task; row < smaller(call.rows, (task + 1) * rows_per_task); ++row)
      norm_row(call, row);
  });
}

// A row is one group of one token.
void gated_norm_row(const GatedNormCall& call, int64_t row) {
  const int64_t size = call.size;
  const auto read = [=](const float* from, int64_t at) { return load_first(from + at, size - at); };
  const float* x = call.inputs + row * size;
  const float* gates = call.gates + row * size;
  const float* weight = call.weight + row % call.groups * size;
  float* outputs = call.outputs + row * size;
  if (call.gate_first) {
    for (int64_t at = 0; at < size; at += kLanes)
      store_first(outputs + at, size - at, read(x, at) * silu(read(gates, at)));
    x = outputs;
  }
  Floats squares{};
  for (int64_t at = 0; at < size; at += kLanes) squares = fma(read(x, at), read(x, at), squares);
  const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / size + call.epsilon);
  for (int64_t at = 0; at < size; at += kLanes) {
    const Floats value = read(x, at) * scale * read(weight, at);
    store_first(outputs + at, size - at, call.gate_first ? value : value * silu(read(gates, at)));
  }
}

void gated_norm(const GatedNormCall& call, int threads) {
  const int64_t rows = call.tokens * call.groups, rows_per_task = ceil_divide(2048, call.size);
  parallel_for(threads_for(rows * call.size, threads), ceil_divide(rows, rows_per_task), [&](int64_t task) {
    for (int64_t row = task * rows_per_task; row < smaller(rows, (task + 1) * rows_per_task); ++row)
      gated_norm_row(call, row);
  });
}

}  // namespace
}  // namespace engine
