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

ALWAYS_INLINE Floats activate(Activation activation, float limit, Floats x) {
  if (activation == Activation::kNone) return x;
  if (activation == Activation::kSilu) return silu(x);
  // GELU's tanh approximation is also x times a sigmoid.
  if (activation == Activation::kGelu) {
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
