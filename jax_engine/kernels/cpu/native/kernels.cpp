// Compiled once for each instruction set, with that set's flags and its name in INSTRUCTION_SET.
#include "attention.h"
#include "bidirectional.h"
#include "convolution.h"
#include "linear.h"
#include "norm.h"
#include "quantize.h"
#include "recurrence.h"
#include "routing.h"
#include "sample.h"

namespace engine {
namespace {

void any_linear(const LinearCall& call, int threads) {
  // An instruction set borrows the products that it would compile no differently, which shortens the build.
#if defined(__AVX512BF16__)
  if (call.bits == 16) return linear<FloatProduct<Bfloat16>>(call, threads);
  return avx512_vnni.linear(call, threads);
#elif defined(__AVX512VNNI__)
  return call.floats ? avx512.linear(call, threads) : linear<IntegerProduct>(call, threads);
#else
  if (call.bits == 32) return linear<FloatProduct<Float32>>(call, threads);
  if (call.bits == 16) return linear<FloatProduct<Bfloat16>>(call, threads);
  if (call.floats) return linear<Float8Product>(call, threads);
  return linear<IntegerProduct>(call, threads);
#endif
}

void any_attend(const AttentionCall& call, int threads) {
  if (call.pool_type == PoolType::kFloat32) return Attention<Float32>(call, threads).run();
  if (call.pool_type == PoolType::kBfloat16) return Attention<Bfloat16>(call, threads).run();
  return Attention<PoolCodes>(call, threads).run();
}

}  // namespace

const Kernels INSTRUCTION_SET = {
    any_linear, quantize, norm, any_attend, sample, route, sort_by_expert, combine, gated_norm, convolve, recur,
    attend_bidirectional,
};

}  // namespace engine
