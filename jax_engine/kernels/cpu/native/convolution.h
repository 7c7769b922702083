// The causal, depthwise convolution over tokens. A slot of the pool is [taps - 1, channels], oldest input first.
//
// A task is one band of channels for all tokens, so it reorders its weights only once. A lane is a channel, and each
// sum takes its taps in order, whether an input comes from the pool or from this step.
#pragma once

#include "activation.h"
#include "states.h"

namespace engine {
namespace {

constexpr int64_t kBandChannels = 256;

class ConvolutionBand {
 public:
  // The band starts at channel `first` of `part`, which is channel `pool_channel` of the pool.
  ConvolutionBand(const ConvolutionCall& call, const ConvolutionCall::Part& part, int64_t first, int64_t pool_channel)
      : call_(call), kept_(call.taps - 1), stride_(part.channels), pool_channel_(pool_channel),
        width_(smaller(kBandChannels, part.channels - first)), inputs_(part.inputs + first),
        bias_(part.bias ? part.bias + first : nullptr), outputs_(part.outputs + first),
        weights_(scratch<float>(Scratch::kTask, call.taps * kBandChannels)),
        history_(scratch<float>(Scratch::kPartials, kept_ * kBandChannels)),
        window_(scratch<const float*>(Scratch::kQueries, call.taps)) {
    fetch_state(0);
    for (int64_t at = 0; at < width_; at += kLanes) {
      const Ints channels = lane_numbers() + int32_t(at);
      const Ints offsets = (channels < int32_t(width_) ? channels : Ints{}) * int32_t(call.taps);
      for (int64_t tap = 0; tap < call.taps; ++tap)
        store(weights_ + tap * kBandChannels + at, gather(part.weights + first * call.taps + tap, offsets));
    }
  }

  void run() const {
    const States& states = call_.states;
    const int64_t live = states.starts[states.sequences];
    for (int64_t sequence = 0; sequence < states.sequences; ++sequence) {
      const int64_t first = states.starts[sequence], end = states.starts[sequence + 1];
      if (first == end) continue;
      fetch_state(sequence + 1);
      read_state(sequence);
      for (int64_t token = first; token < end; ++token) {
        const int64_t coming = smaller(token + 2, live - 1) * stride_;
        fetch_to_read(inputs_ + coming, width_);
        fetch_to_write(outputs_ + coming, width_);
        for (int64_t tap = 0; tap < kept_; ++tap) window_[tap] = window_[tap + 1];
        window_[kept_] = inputs_ + token * stride_;
        weigh(token);
        write_state(token);
      }
    }
  }

 private:
  void fetch_state(int64_t sequence) const {
    const float* state = sequence < call_.states.sequences ? state_before(call_.states, sequence) : nullptr;
    for (int64_t row = 0; state && row < kept_; ++row) fetch_to_read(state + offset_in_slot(row), width_);
  }

  // The state is copied, because any of the sequence's tokens may overwrite its slot.
  void read_state(int64_t sequence) const {
    const float* state = state_before(call_.states, sequence);
    for (int64_t row = 0; row < kept_; ++row) {
      float* copy = history_ + row * kBandChannels;
      if (state) {
        std::memcpy(copy, state + offset_in_slot(row), width_ * sizeof(float));
      } else {
        substitute_state(call_.states, sequence, copy, width_);
      }
      window_[row + 1] = copy;
    }
  }

  void write_state(int64_t token) const {
    float* state = state_after(call_.states, token);
    for (int64_t row = 0; state && row < kept_; ++row)
      std::memcpy(state + offset_in_slot(row), window_[row + 1], width_ * sizeof(float));
  }

  // Stores may alias anything, so the members that the loop needs are read into locals first.
  void weigh(int64_t token) const {
    const int64_t width = width_, taps = call_.taps;
    const float *weights = weights_, *bias = bias_;
    const float* const* window = window_;
    const Activation activation = call_.activation;
    const Floats start = splat(has_bad_write(call_.states, token) ? kNotANumber : 0);
    float* outputs = outputs_ + token * stride_;
    for (int64_t at = 0; at < width; at += kLanes) {
      Floats sum = bias ? start + load_first(bias + at, width - at) : start;
      for (int64_t tap = 0; tap < taps; ++tap)
        sum = fma(load(weights + tap * kBandChannels + at), load_first(window[tap] + at, width - at), sum);
      store_first(outputs + at, width - at, activate(activation, 0, sum));
    }
  }

  int64_t offset_in_slot(int64_t row) const { return row * call_.channels + pool_channel_; }

  const ConvolutionCall& call_;
  const int64_t kept_, stride_, pool_channel_, width_;
  const float* const inputs_;
  const float* const bias_;
  float* const outputs_;
  float* const weights_;        // [taps, kBandChannels]
  float* const history_;        // [taps - 1, kBandChannels]
  const float** const window_;  // [taps]: the inputs that each tap multiplies
};

void convolve(const ConvolutionCall& call, int threads) {
  int64_t bands = 0;
  for (int64_t part = 0; part < call.part_count; ++part) bands += ceil_divide(call.parts[part].channels, kBandChannels);
  const int64_t live = call.states.starts[call.states.sequences];
  parallel_for(threads_for(live * call.channels * call.taps, threads), bands, [&](int64_t band) {
    const ConvolutionCall::Part* part = call.parts;
    int64_t first = band * kBandChannels, earlier_channels = 0;
    for (; first >= part->channels; ++part) {
      first -= round_up(part->channels, kBandChannels);
      earlier_channels += part->channels;
    }
    ConvolutionBand(call, *part, first, earlier_channels + first).run();
  });
}

}  // namespace
}  // namespace engine
