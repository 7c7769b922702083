// The integer product's inner loop: a tile of rounded inputs times some runs of a panel.
//
// A span's products are summed exactly, in integers. The spans are then scaled and added in order, so a row's result
// depends neither on its neighbours nor on whether the codes were expanded first.
#pragma once

#include "codes.h"
#include "input_block.h"
#include "narrow_floats.h"
#include "panel.h"

namespace engine {
namespace {

// How a run is cut: into spans that each have a scale, and into parts that each fit the sums of Dots.
template <int Spans, int Parts>
struct Cut {
  static constexpr int kSpans = Spans, kParts = Parts;
};

// Some runs of one panel, with the scales of their groups.
struct Chunk {
  Table table;
  const char* codes;
  int runs;
  int stored_words;      // in a column's run, before any expansion
  const void* scales;    // [groups, kPanel]
  ScaleType scale_type;  // float32 from decode_scales; or, while streaming, a 16-bit float as it is stored
  const float* middles;  // as decode_scales writes them, or null
  int64_t spans_per_group, first_spans;  // The first group may have begun in an earlier chunk.
};

template <bool Streamed, int Vectors>
ALWAYS_INLINE void read_scales(const Chunk& chunk, int64_t at, Floats (&scales)[Vectors]) {
  const float* wide = static_cast<const float*>(chunk.scales) + at;
  const uint16_t* narrow = static_cast<const uint16_t*>(chunk.scales) + at;
  if (!Streamed || chunk.scale_type == ScaleType::kFloat32) {
    UNROLLED for (int v = 0; v < Vectors; ++v) scales[v] = load(wide + v * kLanes);
    return;
  }
  prefetch(narrow, 8 * kCacheLine);
  if (chunk.scale_type == ScaleType::kBfloat16) {
    UNROLLED for (int v = 0; v < Vectors; ++v) scales[v] = widen_bfloat16(narrow + v * kLanes);
  } else {
    UNROLLED for (int v = 0; v < Vectors; ++v) scales[v] = widen_float16(narrow + v * kLanes);
  }
}

// Sums one of the Parts parts of a run. It starts `products`, or is added to them if `continues`.
template <class Codes, int Parts, int Rows, int Vectors, class Fetch>
ALWAYS_INLINE void sum_part(Ints (&products)[Rows][Vectors], bool continues, const RoundedInputs*& inputs,
                            const char*& words, Table table, int part, Fetch fetch) {
  constexpr int kSteps = Codes::kSteps / Parts;
  Dots::Sums dots[Rows][Vectors];
  UNROLLED for (int row = 0; row < Rows; ++row) {
    UNROLLED for (int v = 0; v < Vectors; ++v) dots[row][v] = Dots::Sums(Ints{} + inputs->starts[part][row]);
  }
  UNROLLED for (int step = part * kSteps; step < (part + 1) * kSteps; ++step) {
    const int word = ceil_divide(step * Codes::kWords, Codes::kSteps);
    if (Codes::kStreamed && word * Codes::kSteps < (step + 1) * Codes::kWords) fetch(word);
    Words codes[Vectors];
    inputs = afresh(inputs);
    words = afresh(words);
    UNROLLED for (int v = 0; v < Vectors; ++v)
      codes[v] = Codes::operand(words + offset_in_run<Codes>(v * kLanes), step, table);
    UNROLLED for (int row = 0; row < Rows; ++row) {
      const Ints shared = Ints{} + load<int32_t>(inputs->codes[row] + kRun / Codes::kSteps * step);
      UNROLLED for (int v = 0; v < Vectors; ++v) pin(dots[row][v] = Dots::add(dots[row][v], codes[v], shared));
    }
  }
  UNROLLED for (int row = 0; row < Rows; ++row) {
    const int32_t multipliers = kMultipliesWholeBytes || Parts == 1 ? kUnitMultipliers : inputs->multipliers[part][row];
    UNROLLED for (int v = 0; v < Vectors; ++v)
      products[row][v] = Dots::finish(dots[row][v], multipliers) + (continues ? products[row][v] : Ints{});
  }
}

// `at` is the index in the chunk of the first column's scale.
template <int Rows, int Vectors>
ALWAYS_INLINE void add_span(const Ints (&products)[Rows][Vectors], const RoundedInputs& block, int span,
                            const Floats (&scales)[Vectors], const float* middles, int64_t at, float* sums) {
  Floats totals[Rows][Vectors];
  UNROLLED for (int row = 0; row < Rows; ++row) {
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      const Floats scale = scales[v] * block.scales[row];
      pin(totals[row][v] = fma(to_floats(products[row][v]), scale, load(sums + row * kPanel + v * kLanes)));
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
template <class Codes, class Cut, int Rows>
void add_runs(const Chunk& stored_chunk, const RoundedInputs* inputs, Lookahead& lookahead, float* sums) {
  constexpr int kVectors = vectors_for(Rows), kPartsPerSpan = Cut::kParts / Cut::kSpans;
  const Chunk chunk = stored_chunk;
  Lookahead ahead = lookahead;
  for (int first = 0; first < kPanel; first += kVectors * kLanes) {
    const char* words = chunk.codes + offset_in_run<Codes>(first);
    const RoundedInputs* block = inputs;
    int64_t at = first, spans_left = chunk.first_spans;
    for (int run = 0; run < chunk.runs; ++run, ++block, words += kRunBytes<Codes>) {
      if (!Codes::kStreamed) ahead.steps_far(chunk.stored_words);
      UNROLLED for (int span = 0; span < Cut::kSpans; ++span) {
        Ints products[Rows][kVectors];
        UNROLLED for (int part = 0; part < kPartsPerSpan; ++part) {
          sum_part<Codes, Cut::kParts>(products, part > 0, block, words, chunk.table, span + part,
                                             [&](int word) { ahead.step<kVectors * kLanes>(words, word); });
        }
        Floats scales[kVectors];
        read_scales<Codes::kStreamed>(chunk, at, scales);
        add_span(products, *block, span, scales, chunk.middles, at, sums + first);
        if (--spans_left == 0) at += kPanel, spans_left = chunk.spans_per_group;
      }
    }
  }
  lookahead = ahead;
}

}  // namespace
}  // namespace engine
