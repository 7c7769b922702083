// The sampler. kernels/xla/sample.py states the same steps in JAX, and kernels/noise.py the same noise.
#pragma once

#include "calls.h"
#include "candidates.h"

namespace engine {
namespace {

template <class T>
ALWAYS_INLINE T mix_bits(T h) {
  h = (h ^ (h >> 16)) * 0x85ebca6bu;
  h = (h ^ (h >> 13)) * 0xc2b2ae35u;
  return h ^ (h >> 16);
}

uint32_t noise_key(const SamplingOptions& options, uint32_t key) {
  const uint32_t fields[] = {options.seed_low, options.seed_high, options.choice, uint32_t(options.position)};
  for (uint32_t field : fields) key = mix_bits(key + field);
  return key;
}

// The noise's whole range is less than this, so a token this far below the best cannot win.
constexpr float kNoiseRange = 19.5f;

class RowSampler {
 public:
  RowSampler(const SampleCall& call, int64_t row, int threads)
      : call_(call), options_(call.options[row]), threads_(threads), row_(row), size_(call.vocabulary),
        padded_(round_up(size_, kStride)), raw_(call.logits + row * size_),
        logits_(scratch<float>(Scratch::kTask, 3 * padded_)), spare_(logits_ + padded_) {}

  void run() {
    bool valid = copy_allowed();
    int32_t token = options_.given_token;
    if (valid && !options_.is_given) {
      add_bias();
      penalise();
      const Best best = peak(logits_);
      valid = best.value > -kInfinity && best.value < kInfinity;
      if (valid) token = options_.temperature == 0 ? first_equal(best) : draw(best.value);
    }
    call_.tokens[row_] = token;
    call_.valid[row_] = valid;
    if (valid && options_.wants_logprobs)
      report(call_.processed_logprobs && !options_.is_given ? logits_ : raw_, token);
  }

 private:
  struct Best {
    float value;
    int32_t at;
  };

  Floats read(const float* logits, int64_t at) const { return load_first(logits + at, size_ - at, -kInfinity); }

  // Returns the largest of each part's find(first, end), and the first of those on a tie.
  template <class Find>
  Best best_of_parts(Find find) const {
    const int64_t parts = ceil_divide(size_, kPartLogits);
    Best* found = scratch<Best>(Scratch::kPartials, parts);
    for_parts(threads_, size_, [&](int64_t first, int64_t end) { found[first / kPartLogits] = find(first, end); });
    Best best{-kInfinity, 0};
    for (int64_t part = 0; part < parts; ++part)
      if (found[part].value > best.value) best = found[part];
    return best;
  }

  // Returns whether the model's logits are all finite.
  bool copy_allowed() {
    const uint32_t* allowed = call_.allowed + row_ * ceil_divide(size_, 32);
    const Words lane_bits = (Words{} + 1) << Words(lane_numbers());
    const Best fault = best_of_parts([=, raw = raw_, logits = logits_](uint32_t first, uint32_t end) {
      Ints broken{};
      for_vectors(end - first, [&](uint32_t offset, int64_t count) {
        const uint32_t at = first + offset;
        const Floats logit = load_first(raw + at, count);
        broken |= logit - logit != 0;
        store(logits + at, (lane_bits & (allowed[at / 32] >> at % 32)) != 0 ? logit : splat(-kInfinity));
      });
      return Best{float(any(broken)), int32_t(first)};
    });
    for (int64_t at = size_; at < padded_; ++at) logits_[at] = -kInfinity;
    return fault.value == 0;
  }

  void add_bias() {
    for (int64_t i = row_ * call_.bias_width, end = i + options_.bias_count; i < end; ++i)
      logits_[call_.bias_ids[i]] += call_.bias_values[i];
  }

  template <class Visit>
  void each_known_token(Visit visit) const {
    const int32_t* page = call_.history_pages + row_ * call_.pages_per_row;
    for (int64_t first = 0; first < options_.history_length; first += call_.page_size) {
      const int32_t* tokens = call_.history + *page++ * call_.page_size;
      const int64_t count = smaller(call_.page_size, options_.history_length - first);
      for (int64_t i = 0; i < count; ++i) visit(first + i, tokens[i]);
    }
  }

  void penalise() {
    float* counts = spare_;
    each_known_token([&](int64_t, int32_t token) { counts[token] = 0; });
    each_known_token([&](int64_t position, int32_t token) { counts[token] += position >= options_.prompt_length; });
    each_known_token([&](int64_t, int32_t token) {
      float &count = counts[token], &logit = logits_[token];
      if (count < 0) return;  // An earlier occurrence has already applied the penalties.
      logit = logit > 0 ? logit / options_.repetition_penalty : logit * options_.repetition_penalty;
      if (count > 0) logit = logit - options_.frequency_penalty * count - options_.presence_penalty;
      count = -1;
    });
  }

  // The largest logit, and the start of the first part that has it.
  Best peak(const float* logits) const {
    return best_of_parts([=](int64_t first, int64_t end) {
      Floats peaks = splat(-kInfinity);
      for_vectors(end - first, [&](int64_t at, int64_t count) {
        peaks = maximum(peaks, load_first(logits + first + at, count, -kInfinity));
      });
      return Best{max_lane(peaks), int32_t(first)};
    });
  }

  int32_t first_equal(Best peak) const {
    int64_t at = peak.at;
    while (!any(load(logits_ + at) == peak.value)) at += kLanes;
    while (logits_[at] != peak.value) ++at;
    return at;
  }

  float filter_floor() const {
    float floor = options_.min_p > 0 ? __builtin_logf(options_.min_p) : -kInfinity;
    Candidates candidates(logits_, padded_, spare_);
    if (options_.top_k > 0) {
      candidates.weigh(threads_, [](Floats) { return splat(1); });
      floor = candidates.raise_floor(floor, options_.top_k);
    }
    if (options_.top_p < 1) {
      candidates.weigh(threads_, [](Floats logits) { return exp(logits); });
      floor = candidates.raise_floor(floor, options_.top_p * candidates.weight_from(floor));
    }
    return floor;
  }

  int32_t draw(float best) {
    for_parts(threads_, size_, [best, logits = logits_, temperature = options_.temperature](int64_t at, int64_t end) {
      for (; at < end; at += kLanes) store(logits + at, (load(logits + at) - best) / temperature);
    });
    const float floor = filter_floor();
    return best_of_parts([&](int64_t first, int64_t end) { return draw_part(floor, first, end); }).at;
  }

  // Removes a part's logits that are below the floor, and returns its best token after the noise.
  Best draw_part(float floor, int64_t first, int64_t end) {
    const uint32_t first_key = noise_key(options_, 0x9e3779b9), second_key = noise_key(options_, 0x7f4a7c15);
    float* const logits = logits_;
    Floats scores = splat(-kInfinity);
    Ints winners{};
    for (int64_t at = first; at < end; at += kLanes) {
      const Floats logit = load(logits + at) >= floor ? load(logits + at) : splat(-kInfinity);
      store(logits + at, logit);
      if (!any(logit > -kNoiseRange)) continue;
      const Ints ids = lane_numbers() + int32_t(at);
      const Words hash = mix_bits(mix_bits(Words(ids) + first_key) ^ second_key);
      const Floats score = logit - log(-log((to_floats(Ints(hash >> 9)) + 0.5f) * 0x1p-23f));
      winners = score > scores ? ids : winners;
      scores = maximum(score, scores);
    }
    const float top = max_lane(scores);
    int32_t token = size_ - 1;
    for (int lane = 0; lane < kLanes; ++lane)
      if (scores[lane] == top) token = smaller(token, winners[lane]);
    return {top, token};
  }

  void report(const float* logits, int32_t token) const {
    const float best = peak(logits).value, chosen = logits[token];
    const int64_t count = call_.top_count;
    int32_t* ids = call_.top_ids + row_ * count;
    float* top = call_.top_logprobs + row_ * count;
    for (int64_t i = 0; i < count; ++i) ids[i] = 0, top[i] = -kInfinity;
    Floats totals{}, ahead{};
    for (int64_t at = 0; at < size_; at += kLanes) {
      const Floats logit = read(logits, at);
      totals += exp(logit - best);
      ahead += (lane_numbers() + int32_t(at) < token ? logit >= chosen : logit > chosen) ? splat(1) : Floats{};
      if (count == 0 || !any(logit > top[count - 1])) continue;
      for (int64_t id = at; id < smaller(at + kLanes, size_); ++id) {
        if (!(logits[id] > top[count - 1])) continue;
        int64_t place = count - 1;
        for (; place > 0 && logits[id] > top[place - 1]; --place)
          ids[place] = ids[place - 1], top[place] = top[place - 1];
        ids[place] = id, top[place] = logits[id];
      }
    }
    const float log_total = __builtin_logf(sum_lanes(totals));
    for (int64_t i = 0; i < count; ++i) top[i] = top[i] - best - log_total;
    call_.logprobs[row_] = chosen - best - log_total;
    call_.ranks[row_] = 1 + sum_lanes(ahead);
  }

  const SampleCall& call_;
  const SamplingOptions options_;
  const int threads_;
  const int64_t row_, size_, padded_;
  const float* const raw_;
  float *const logits_, *const spare_;
};

void sample(const SampleCall& call, int threads) {
  // A single row runs on the calling thread, which leaves the pool free for its parts.
  const int row_threads = call.rows == 1 ? threads : 1;
  parallel_for(threads, call.rows, [&](int64_t row) { RowSampler(call, row, row_threads).run(); });
}

}  // namespace
}  // namespace engine
