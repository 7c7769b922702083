// What the float and integer products share: how they prefetch a panel's weights.
#pragma once

#include "calls.h"
#include "vectors.h"

namespace engine {
namespace {

constexpr int64_t kNearBytes = 2048, kFarBytes = 16384;

// Fetches the weights in address order, which memory serves faster than the order of use: far ahead into the second
// level of cache, and from there into the first.
struct Lookahead {
  const void* far;
  int64_t bytes_per_step;  // While several passes run over one panel, they share the work of fetching the next.

  // A step of a pass uses one cache line from each block that it covers.
  template <int Columns>
  ALWAYS_INLINE void step(const void* blocks, int line) {
    constexpr int kLines = ceil_divide(Columns, kBlock);
    UNROLLED for (int at = 0; at < kLines; ++at) {
      prefetch<kSecondLevel>(far, at * kCacheLine);
      prefetch(blocks, kNearBytes + (line * kLines + at) * kCacheLine);
    }
    far = beyond(far, bytes_per_step);
  }

  // The same, for a pass whose own weights are in the first level already.
  template <int Columns>
  ALWAYS_INLINE void step_far() {
    constexpr int kLines = ceil_divide(Columns, kBlock);
    UNROLLED for (int at = 0; at < kLines; ++at) prefetch<kSecondLevel>(far, at * kCacheLine);
    far = beyond(far, bytes_per_step);
  }

  // Several of those at once, which takes fewer instructions if many passes share the work.
  ALWAYS_INLINE void steps_far(int steps) {
    for (int64_t at = 0; at < steps * bytes_per_step; at += kCacheLine) prefetch<kSecondLevel>(far, at);
    far = beyond(far, steps * bytes_per_step);
  }
};

// A tile with few rows takes a whole panel at once, or as much as fits, so that enough independent sums are in flight.
constexpr int vectors_for(int rows) { return smaller(rows * 4 <= kRegisters / 2 ? 4 : 2, kPanel / kLanes); }

}  // namespace
}  // namespace engine
