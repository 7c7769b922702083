// Finds the floor of top-k or top-p, which is the lowest logit to keep. It needs no sort: it bisects, over a list that
// shrinks as the floor rises.
#pragma once

#include "vectors.h"

namespace engine {
namespace {

constexpr int kStride = 4 * kLanes, kPartLogits = 4096;

// Calls body(first, end) for each part of a row of logits. A pass that sums cannot use it, since a sum has one order.
template <class Body>
void for_parts(int threads, int64_t size, Body body) {
  parallel_for(threads, ceil_divide(size, kPartLogits),
               [&](int64_t part) { body(part * kPartLogits, smaller((part + 1) * kPartLogits, size)); });
}

class Candidates {
 public:
  // The logits are at most zero, and `size` is a multiple of kStride. `spare` holds twice as many floats.
  Candidates(const float* logits, int64_t size, float* spare)
      : logits_(logits), size_(size), kept_(spare), weights_(spare + size) {}

  template <class Weight>
  void weigh(int threads, Weight weight) {
    for_parts(threads, size_, [weight, logits = logits_, weights = weights_](int64_t first, int64_t end) {
      for (int64_t at = first; at < end; at += kLanes) store(weights + at, weight(load(logits + at)));
    });
  }

  float weight_from(float floor) const {
    Floats sums[kStride / kLanes] = {};
    for (int64_t first = 0; first < size_; first += kStride) {
      UNROLLED for (int v = 0; v < kStride / kLanes; ++v) {
        const int64_t at = first + v * kLanes;
        sums[v] += load(logits_ + at) >= floor ? load(weights_ + at) : Floats{};
      }
    }
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  // Returns the highest floor, no lower than `lowest`, above which the weights add up to `target`. It bisects the bits
  // of the floor's magnitude.
  float raise_floor(float lowest, float target) {
    constexpr uint32_t kTwo = 0x40000000, kHalfOctave = 1 << 22;
    uint32_t low = 0, high = load<uint32_t>(&lowest) & 0x7fffffff;
    for (bool narrowed = false; low < high;) {
      // Most floors are near the top logit, so the search steps down from there until it has enough, then bisects.
      const uint32_t probe = narrowed ? (low + high) / 2 : smaller(larger(low + kHalfOctave, kTwo), high - 1);
      const float floor = -load<float>(&probe);
      if (weight_from(floor) < target) {
        low = probe + 1;
        continue;
      }
      high = probe;
      if (!narrowed) keep_from(floor), narrowed = true;
    }
    return -load<float>(&high);
  }

 private:
  void keep_from(float floor) {
    int64_t count = 0;
    for (int64_t first = 0; first < size_; first += kLanes) {
      if (!any(load(logits_ + first) >= floor)) continue;
      for (int64_t at = first; at < first + kLanes; ++at) {
        const float logit = logits_[at];
        kept_[count] = logit, weights_[count] = weights_[at];
        count += logit >= floor;
      }
    }
    logits_ = kept_, size_ = round_up(count, kStride);
    for (; count < size_; ++count) kept_[count] = -kInfinity, weights_[count] = 0;
  }

  const float* logits_;
  int64_t size_;
  float *const kept_, *const weights_;
};

}  // namespace
}  // namespace engine
