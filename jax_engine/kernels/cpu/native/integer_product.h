// A band of inputs times a panel of integer codes, which is [runs, 2, words, kBlock] in 32-bit words.
//
// The panel is taken a chunk at a time, so that the chunk stays in the first level of cache while every tile uses it.
// A few rows decode the codes in registers. For more, the chunk is expanded to bytes once.
#pragma once

#include "destination.h"
#include "integer_tile.h"
#include "scales.h"

namespace engine {
namespace {

class IntegerProduct {
  static constexpr int kChunkRuns = 16;
  static constexpr bool kShortSums = !kMultipliesWholeBytes;

 public:
  static constexpr int kRows = kIntegerRows, kDepths = kRun;
  using InputBlock = RoundedInputs;

  explicit IntegerProduct(const LinearCall& call) : call_(call) {
    const int reach = call.table ? reach_of(call.table) : 1 << (call.bits - 1);
    const bool is_signed = kTakesSignedCodes && (call.table || call.bits == 8);
    rounding_.spans = call.fine.group < kRun ? 2 : 1;
    rounding_.parts = kShortSums && reach > 16 ? 2 : rounding_.spans;
    rounding_.bias = is_signed ? 0 : reach;
    rounding_.evens_first = call.bits < 8;
    rounding_.headroom = kShortSums && reach > 32;
    for (int at = 0; call.table && at < 4 * kLanes; ++at) table_[at] = call.table[at % 16] + rounding_.bias;
    if (rounding_.spans == 2) {
      choose_loops<Cut<2, 2>>();
    } else if (rounding_.parts == 1) {
      choose_loops<Cut<1, 1>>();
    } else if constexpr (kShortSums) {
      choose_loops<Cut<1, 2>>();
    }
  }

  int64_t panel_bytes() const { return call_.blocks * run_bytes(); }

  ALWAYS_INLINE void set_row(InputBlock& to, int row, const float* from, int64_t expert, int64_t run) const {
    if (!call_.order) return round_run(to, row, from + run * kRun, call_.depth - run * kRun, rounding_);
    const int32_t* order = call_.order + (expert * call_.blocks + run) * kRun;
    Floats gathered[kRun / kLanes];
    UNROLLED for (int v = 0; v < kRun / kLanes; ++v) gathered[v] = gather(from, load<Ints>(order + v * kLanes));
    round_run(to, row, reinterpret_cast<const float*>(gathered), kRun, rounding_);
  }

  // The first tile is the tallest.
  void multiply(const InputBlock* inputs, const RowTile* tiles, int64_t count, int64_t panel, Lookahead& lookahead,
                const Destination& destination) const {
    alignas(kCacheLine) char expanded[kChunkRuns * kRunBytes<ByteCodes>];
    alignas(kCacheLine) float scales[kChunkRuns * 2 * kPanel], middles[kChunkRuns * 2 * kPanel];
    const BandSums<kRows> band(tiles, count, destination);
    const bool streams = count <= streamed_tiles_ && tiles[0].rows <= streamed_rows_;
    const ScaleLevel& fine = call_.fine;
    const bool has_middles = call_.zeros || fine.offsets;
    const bool reads_stored_scales = streams && bytes_of(fine.type) == 2 && !has_middles && !call_.coarse.scales;
    Chunk chunk{table_};
    chunk.stored_words = call_.bits;
    chunk.scales = scales;
    chunk.scale_type = reads_stored_scales ? fine.type : ScaleType::kFloat32;
    chunk.middles = has_middles ? middles : nullptr;
    chunk.spans_per_group = spans_in(fine.group);
    for (int64_t run = 0; run < call_.blocks; run += kChunkRuns) {
      chunk.runs = smaller(kChunkRuns, call_.blocks - run);
      chunk.codes = static_cast<const char*>(call_.values) + panel * panel_bytes() + run * run_bytes();
      const uint32_t depth = run * kRun, group = fine.group, first = depth / group;
      chunk.first_spans = spans_in(group - depth % group);
      if (reads_stored_scales) {
        chunk.scales = static_cast<const uint16_t*>(fine.scales) + (panel * fine.groups + first) * kPanel;
      } else {
        decode_scales(call_, {panel, first, (depth + chunk.runs * kRun - 1) / group + 1 - first}, scales, middles);
      }
      if (!streams && expand_) {
        expand_(chunk.codes, chunk.runs, table_, expanded);
        chunk.codes = expanded;
      }
      band.add_chunk(run == 0, run + chunk.runs == call_.blocks, [&](int64_t index, int rows, float* sums) {
        (streams ? streamed_ : cached_)[rows - 1](chunk, inputs + index * call_.blocks + run, lookahead, sums);
      });
    }
  }

 private:
  using Loop = void (*)(const Chunk&, const InputBlock*, Lookahead&, float*);

  static int reach_of(const int8_t* table) {
    int reach = 0;
    for (int at = 0; at < 16; ++at) reach = larger(reach, larger(table[at], -table[at]));
    return reach;
  }

  // Lists the loops for tiles of 1 to Rows rows.
  template <class Codes, class Cut, int Rows>
  static int list_loops(Loop* loops) {
    if constexpr (Rows > 0) {
      loops[Rows - 1] = add_runs<Codes, Cut, Rows>;
      list_loops<Codes, Cut, Rows - 1>(loops);
    }
    return Rows;
  }

  // Codes are decoded in registers for up to `tiles` tiles of up to Rows rows.
  template <class Codes, class Cut, int Rows>
  void stream(int tiles) {
    streamed_rows_ = list_loops<Codes, Cut, Rows>(streamed_);
    streamed_tiles_ = tiles;
    if constexpr (Codes::kWords < ByteCodes::kWords) expand_ = expand<Codes>;
  }

  // Each loop takes time to compile, so those that decode in registers exist only for the formats that are in use.
  template <class Cut>
  void choose_loops() {
    constexpr bool kHalves = Cut::kSpans == 2, kWhole = Cut::kParts == 1, kSplit = !kHalves && !kWhole;
    constexpr int kFew = kLanes > 4 || kMultipliesWholeBytes ? 4 : 1;
    list_loops<Cached<ByteCodes>, Cut, kRows>(cached_);
    if (call_.table) return stream<TableCodes, Cut, kSplit ? 1 : kFew>(1);
    if (call_.bits == 2) return stream<PlaneCodes<2>, Cut, kHalves ? 1 : 0>(1);
    if (call_.bits == 3) return stream<PlaneCodes<3>, Cut, kHalves ? 1 : 0>(1);
    if (call_.bits == 4) return stream<PlaneCodes<4>, Cut, kWhole ? kRows : kHalves ? 1 : 0>(2);
    if (call_.bits == 5) return stream<PlaneCodes<5>, Cut, kWhole ? kFew : 0>(1);
    if (call_.bits == 6) return stream<PlaneCodes<6>, Cut, kWhole && kShortSums ? 0 : kFew>(1);
    return stream<ByteCodes, Cut, kSplit ? kFew : kWhole && !kShortSums ? kRows : 0>(2);
  }

  int64_t spans_in(int64_t depths) const { return depths * rounding_.spans / kRun; }
  int64_t run_bytes() const { return call_.bits * kPanel * 4; }

  const LinearCall& call_;
  Rounding rounding_;
  Table table_{};
  Loop streamed_[kRows] = {}, cached_[kRows] = {};  // by the tile's rows, less one
  int streamed_rows_, streamed_tiles_;
  void (*expand_)(const char*, int, const Table&, char*) = nullptr;
};

}  // namespace
}  // namespace engine
