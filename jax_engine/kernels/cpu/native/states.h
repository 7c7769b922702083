// The slots of a pool of recurrent states. Every slot that a kernel uses is checked here.
#pragma once

#include "calls.h"
#include "vectors.h"

namespace engine {
namespace {

// The state in a slot, or null for the null slot and for one that is out of range.
ALWAYS_INLINE float* state_in(const States& states, int32_t slot) {
  return slot > 0 && slot < states.slots ? states.pool + slot * states.slot_floats : nullptr;
}

// Where the state after a token is kept, or null.
ALWAYS_INLINE float* state_after(const States& states, int64_t token) { return state_in(states, states.writes[token]); }

// Where a sequence's first state is, or null if it starts from `substitute_state`.
ALWAYS_INLINE const float* state_before(const States& states, int64_t sequence) {
  return state_in(states, states.reads[sequence]);
}

// The null slot stands for zeros. A slot that is out of range stands for NaN, which the step then flags.
ALWAYS_INLINE void substitute_state(const States& states, int64_t sequence, float* to, int64_t count) {
  const Floats value = splat(states.reads[sequence] == 0 ? 0 : kNotANumber);
  for (int64_t at = 0; at < count; at += kLanes) store_first(to + at, count - at, value);
}

// A token whose state should go to a slot that is out of range keeps none, and its outputs are NaN.
ALWAYS_INLINE bool has_bad_write(const States& states, int64_t token) {
  return states.writes[token] < 0 || states.writes[token] >= states.slots;
}

}  // namespace
}  // namespace engine
