// The activations that the kernels apply to their results.
#pragma once

#include "calls.h"
#include "vectors.h"

namespace engine {
namespace {

ALWAYS_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }

ALWAYS_INLINE Floats silu(Floats x) { return x / (1 + exp(-x)); }

// A NaN stays one.
ALWAYS_INLINE Floats at_most(float limit, Floats x) { return x > limit ? splat(limit) : x; }

// x times the normal distribution's probability of less than x. The polynomial is a minimax fit to the logarithm of that
// distribution's tail, which it gives within 1e-7. It falls steadily, so the tail is exactly 0 by the limit.
ALWAYS_INLINE Floats gelu(Floats x) {
  constexpr float kTerms[] = {1.10874707e-5f, -4.6164565e-5f, -4.79897339e-4f, 7.50231184e-3f,
                              -5.27808145e-2f, -0.459125489f,  -1.15111291f,    -1};
  const Floats distance = at_most(16, Floats(Words(x) & 0x7fffffff));
  Floats logarithm = splat(-6.08310302e-7f);
  UNROLLED for (float term : kTerms) logarithm = fma(logarithm, distance, splat(term));
  return fma(-distance, exp2<6>(logarithm), maximum(Floats{}, x));
}

ALWAYS_INLINE Floats activate(Activation activation, float limit, Floats x) {
  if (activation == Activation::kNone) return x;
  if (activation == Activation::kSilu) return silu(x);
  if (activation == Activation::kGelu) return gelu(x);
  // GELU's tanh approximation is also x times a sigmoid.
  if (activation == Activation::kGeluTanh) {
    const Floats slope = x * fma(x * x, splat(0.0713548163f), splat(1.59576912f));
    return x / (1 + exp(-slope));
  }
  if (activation == Activation::kReluSquared) return x < 0 ? Floats{} : x * x;
  if (activation == Activation::kSoftCap) {
    const Floats growth = exp(x * (2 / limit));
    return limit * ((growth - 1) / (growth + 1));
  }
  const Floats clamped = at_most(limit, x);
  return clamped / (1 + exp(-1.702f * clamped));
}

// What an activated gate multiplies.
ALWAYS_INLINE Floats gated_operand(Activation activation, float limit, Floats up) {
  return activation == Activation::kClampedSwiglu ? 1 - at_most(limit, -at_most(limit, up)) : up;
}

}  // namespace
}  // namespace engine
