// Adds an adapter's addends to a linear's products, and then applies the activation and the gate.
#pragma once

#include "activation.h"

namespace engine {
namespace {

void add_and_fuse_row(const AddendCall& call, int64_t row) {
  const bool has_addend = call.has_addend[row];
  const auto sum = [=](const AddendCall::Part& part, int64_t at) {
    const int64_t offset = row * part.width + at;
    const Floats product = load_first(part.products + offset, part.width - at);
    return has_addend ? product + load_first(part.addends + offset, part.width - at) : product;
  };
  for (int64_t index = 0; index < (call.gated ? 1 : call.part_count); ++index) {
    const AddendCall::Part part = call.parts[index];
    for (int64_t at = 0; at < part.width; at += kLanes) {
      Floats value = activate(call.activation, call.limit, sum(part, at));
      if (call.gated) value *= gated_operand(call.activation, call.limit, sum(call.parts[1], at));
      store_first(part.outputs + row * part.width + at, part.width - at, value);
    }
  }
}

void add_and_fuse(const AddendCall& call, int threads) {
  int64_t width = 0;
  for (int64_t index = 0; index < call.part_count; ++index) width += call.parts[index].width;
  parallel_for(threads_for(call.rows * width, threads), call.rows, [&](int64_t row) { add_and_fuse_row(call, row); });
}

}  // namespace
}  // namespace engine
