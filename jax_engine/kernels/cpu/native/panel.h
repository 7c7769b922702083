// What the two kinds of product share: how they fetch a panel's weights ahead of use.
#pragma once

#include "calls.h"
#include "vectors.h"

namespace engine {
namespace {

constexpr int64_t kPrefetchBytes = 4096;

// A step of a pass over a panel uses two cache lines, one from each of its blocks. `fetch` goes with each step.
struct Lookahead {
  const void* next_panel;
  int64_t bytes_per_step;  // While several passes run over one panel, they share the work of fetching the next.
  int64_t offset = 0;

  // `reached` counts in address order, which memory serves faster than the order of use.
  ALWAYS_INLINE void fetch(const void* reached, bool first_columns) {
    if (first_columns && !bytes_per_step) {
      // A single pass waits for memory, and the second level can have more lines on their way than the first.
      prefetch<kSecondLevel>(reached, kPrefetchBytes);
      prefetch<kSecondLevel>(reached, kPrefetchBytes + kCacheLine);
    } else if (first_columns) {
      prefetch(reached, kPrefetchBytes);
      prefetch(reached, kPrefetchBytes + kCacheLine);
    }
    if (bytes_per_step) prefetch<kSecondLevel>(next_panel, offset += bytes_per_step);
  }
};

// Short tiles take a whole panel at once, or as much as fits, to have enough independent sums in flight.
constexpr int vectors_for(int rows) { return smaller(rows * 4 <= kRegisters / 2 ? 4 : 2, kPanel / kLanes); }

}  // namespace
}  // namespace engine
