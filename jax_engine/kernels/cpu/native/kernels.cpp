// Compiled once for each instruction set, with that set's flags and its name in INSTRUCTION_SET.
#include "attention.h"
#include "linear.h"
#include "norm.h"
#include "sample.h"

namespace engine {
namespace {

template <class Body>
auto with_format(Precision precision, Body body) {
  return precision == Precision::kBfloat16 ? body(Bfloat16()) : body(Float32());
}

}  // namespace

const Kernels INSTRUCTION_SET = {
    [](const LinearCall& call, int threads) {
      with_format(call.precision, [&](auto format) { linear<decltype(format)>(call, threads); });
    },
    norm,
    [](const AttentionCall& call, int threads) {
      with_format(call.precision, [&](auto format) { attend<decltype(format)>(call, threads); });
    },
    sample,
};

}  // namespace engine
