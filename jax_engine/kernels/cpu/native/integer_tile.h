// The integer product's inner loop: a tile of rounded inputs times some runs of a panel.
//
// A span's products are summed exactly, in integers. The spans are then scaled and added in order, so a row's result
// depends neither on its neighbours nor on whether the codes were expanded first.
#pragma once

#include "codes.h"
#include "input_block.h"
#include "panel.h"

namespace engine {
namespace {

// Some runs of one panel, with their scales as decode_scales writes them.
struct Chunk {
  Table table;
  const char* codes;
  int runs;
  int stored_words;      // in a column's run, before any expansion
  const float* scales;   // [runs, scales_per_run, kPanel]
  const float* middles;  // the same, or null
  int scales_per_run;
};

// Adds the products of steps [First, First + Steps) to `dots`.
template <class Dots, class Codes, int Rows, int Vectors, class Fetch>
ALWAYS_INLINE void add_steps(typename Dots::Sums (&dots)[Rows][Vectors], const RoundedInputs<Dots>& block,
                             const char* words, Table table, int first, int steps, Fetch fetch) {
  UNROLLED for (int step = first; step < first + steps; ++step) {
    const int word = ceil_divide(step * Codes::kWords, Codes::kSteps);
    if (Codes::kStreamed && word * Codes::kSteps < (step + 1) * Codes::kWords) fetch(word);
    Words codes[Vectors];
    const RoundedInputs<Dots>* inputs = afresh(&block);
    UNROLLED for (int v = 0; v < Vectors; ++v)
      codes[v] = Codes::operand(words + offset_in_run<Codes>(v * kLanes), step, table);
    UNROLLED for (int row = 0; row < Rows; ++row) {
      const Ints shared = Ints{} + load<int32_t>(inputs->codes[row] + kRun / Codes::kSteps * step);
      UNROLLED for (int v = 0; v < Vectors; ++v) pin(dots[row][v] = Dots::add(dots[row][v], codes[v], shared));
    }
  }
}

// `at` is the index in the chunk of the first column's scale.
template <class Dots, int Rows, int Vectors>
ALWAYS_INLINE void add_span(const typename Dots::Sums (&dots)[Rows][Vectors], const RoundedInputs<Dots>& block, int span,
                            const float* scales, const float* middles, int at, float* sums) {
  Floats totals[Rows][Vectors];
  UNROLLED for (int row = 0; row < Rows; ++row) {
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      const Floats scale = load(scales + at + v * kLanes) * block.scales[row];
      pin(totals[row][v] = fma(to_floats(Dots::finish(dots[row][v])), scale, load(sums + row * kPanel + v * kLanes)));
    }
  }
  if (middles) {
    UNROLLED for (int row = 0; row < Rows; ++row) {
      UNROLLED for (int v = 0; v < Vectors; ++v)
        totals[row][v] = fma(load(middles + at + v * kLanes), splat(block.totals[span][row]), totals[row][v]);
    }
  }
  UNROLLED for (int row = 0; row < Rows; ++row) {
    UNROLLED for (int v = 0; v < Vectors; ++v) store(sums + row * kPanel + v * kLanes, totals[row][v]);
  }
}

// Adds the chunk's products to `sums`, which is [Rows, kPanel].
template <class Dots, class Codes, int Span, int Rows>
void add_chunk(const Chunk& stored_chunk, const RoundedInputs<Dots>* inputs, Lookahead& lookahead, float* sums) {
  constexpr int kVectors = vectors_for(Rows), kSpans = kRun / Span, kSteps = Codes::kSteps / kSpans;
  const Chunk chunk = stored_chunk;
  const int second_half = (chunk.scales_per_run - 1) * kPanel;
  Lookahead ahead = lookahead;
  for (int first = 0; first < kPanel; first += kVectors * kLanes) {
    const char* words = chunk.codes + offset_in_run<Codes>(first);
    for (int run = 0, at = first; run < chunk.runs; ++run, words += kRunBytes<Codes>, at += kPanel + second_half) {
      if (!Codes::kStreamed) ahead.skip(chunk.stored_words);
      UNROLLED for (int span = 0; span < kSpans; ++span) {
        typename Dots::Sums dots[Rows][kVectors];
        UNROLLED for (int row = 0; row < Rows; ++row) {
          const auto start = typename Dots::Sums(Ints{} + inputs[run].starts[span][row]);
          UNROLLED for (int v = 0; v < kVectors; ++v) dots[row][v] = start;
        }
        add_steps<Dots, Codes>(dots, inputs[run], words, chunk.table, span * kSteps, kSteps,
                               [&](int word) { ahead.step<kVectors * kLanes>(words, word); });
        add_span(dots, *afresh(inputs + run), span, chunk.scales, chunk.middles, at + span * second_half, sums + first);
      }
    }
  }
  lookahead = ahead;
}

}  // namespace
}  // namespace engine
