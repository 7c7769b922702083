// Copies matrices from the canonical layout into the panels that panels.py describes. No instruction set matters here.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "calls.h"
#include "threads.h"

namespace engine {

struct InterleaveCall {
  struct Part {
    const char* data;  // [experts, outputs, row_bytes]
    int64_t outputs;
  };
  std::vector<Part> parts;
  int64_t experts, row_bytes, panels, blocks, words;
  bool gated;
  void* result;  // [experts, panels, blocks, 2, words, kBlock]
};

// Fills one half of a panel from `rows` rows, which may be fewer than kBlock, and pads it with zeros.
template <class Word>
void interleave_half(const InterleaveCall& call, const char* from, int64_t rows, Word* to) {
  const int64_t row_bytes = call.row_bytes, words = call.words;
  for (int64_t block = 0, at = 0; block < call.blocks; ++block, to += words * kBlock) {
    for (int64_t word = 0; word < words; ++word, at += sizeof(Word), to += kBlock) {
      const int64_t bytes = std::min<int64_t>(sizeof(Word), row_bytes - at);
      if (rows == kBlock && bytes == sizeof(Word)) {
#pragma GCC unroll 16
        for (int row = 0; row < kBlock; ++row) std::memcpy(to + row, from + row * row_bytes + at, sizeof(Word));
        continue;
      }
      std::fill_n(to, kBlock, 0);
      for (int row = 0; row < rows && bytes > 0; ++row) std::memcpy(to + row, from + row * row_bytes + at, bytes);
    }
  }
}

template <class Word>
void interleave(const InterleaveCall& call, int threads) {
  parallel_for(threads, call.experts * call.panels, [&](int64_t task) {
    const int64_t expert = task / call.panels, half_words = call.words * kBlock;
    for (int half = 0; half < 2; ++half) {
      const InterleaveCall::Part* part = &call.parts[call.gated ? half : 0];
      int64_t first = task % call.panels * (call.gated ? kBlock : kPanel);
      for (; first >= part->outputs; ++part) first -= (part->outputs + kPanel - 1) / kPanel * kPanel;
      first = std::min(first + (call.gated ? 0 : half * kBlock), part->outputs);
      interleave_half(call, part->data + (expert * part->outputs + first) * call.row_bytes,
                      std::min<int64_t>(kBlock, part->outputs - first),
                      static_cast<Word*>(call.result) + (task * call.blocks * 2 + half) * half_words);
    }
  });
}

}  // namespace engine
