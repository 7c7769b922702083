// Turns a panel's stored scales, zero points and offsets into floats, so that a product need not know their types.
#pragma once

#include "calls.h"
#include "narrow_floats.h"
#include "tile.h"

namespace engine {
namespace {

constexpr int64_t kScalesAheadBytes = 2048;

constexpr int bytes_of(ScaleType type) {
  return type == ScaleType::kFloat32 ? 4 : type == ScaleType::kBfloat16 || type == ScaleType::kFloat16 ? 2 : 1;
}

template <ScaleType Type>
ALWAYS_INLINE Floats widen_scales(const uint8_t* from) {
  if constexpr (Type == ScaleType::kFloat32) return load(from);
  if constexpr (Type == ScaleType::kBfloat16) return widen_bfloat16(from);
  if constexpr (Type == ScaleType::kFloat16) return widen_float16(load<Halves>(from));
  if constexpr (Type == ScaleType::kE8m0) return widen_e8m0(from);
  if constexpr (Type == ScaleType::kE4m3) return widen_e4m3(from);
  if constexpr (Type == ScaleType::kInt8) return to_floats(widen_signed_bytes(from));
}

// Reads one group's scales or offsets, for a panel's columns. `index` counts groups from the start of the array.
template <ScaleType Type>
ALWAYS_INLINE void read_group(const void* array, int64_t index, Floats (&to)[kPanelVectors]) {
  constexpr int kBytes = bytes_of(Type);
  const uint8_t* from = static_cast<const uint8_t*>(array) + index * kPanel * kBytes;
  UNROLLED for (int at = 0; at < kPanel * kBytes; at += kCacheLine) prefetch(from, kScalesAheadBytes + at);
  UNROLLED for (int v = 0; v < kPanelVectors; ++v) to[v] = widen_scales<Type>(from + v * kLanes * kBytes);
}

// Follows the group that holds a depth, without a division for each step.
struct GroupCursor {
  int64_t index, depths_left;

  GroupCursor(const ScaleLevel& level, int64_t panel, uint32_t depth)
      : index(panel * level.groups + depth / uint32_t(level.group)),
        depths_left(level.group - depth % uint32_t(level.group)) {}
};

// Calls write(row, v, values) with the fine scales or offsets of `count` rows, each times its coarse one.
template <ScaleType Type, class Write>
ALWAYS_INLINE void each_row(const LinearCall& call, const void* fine, const void* coarse, int64_t panel, int64_t depth,
                            int64_t stride, int count, Write write) {
  const int64_t group = call.fine.group;
  GroupCursor cursor(call.fine, panel, depth);
  for (int row = 0; row < count;) {
    Floats factors[kPanelVectors];
    int end = count;
    UNROLLED for (Floats& factor : factors) factor = splat(1);
    if (coarse) {
      const GroupCursor outer(call.coarse, panel, depth + row * stride);
      if (call.coarse.type == ScaleType::kFloat16) read_group<ScaleType::kFloat16>(coarse, outer.index, factors);
      if (call.coarse.type == ScaleType::kFloat32) read_group<ScaleType::kFloat32>(coarse, outer.index, factors);
      end = smaller(count, row + uint32_t(outer.depths_left + stride - 1) / uint32_t(stride));
    }
    for (; row < end; ++row) {
      Floats values[kPanelVectors];
      read_group<Type>(fine, cursor.index, values);
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) write(row * kPanel + v * kLanes, values[v] * factors[v]);
      if ((cursor.depths_left -= stride) == 0) ++cursor.index, cursor.depths_left = group;
    }
  }
}

template <ScaleType Type>
void decode_scales_of(const LinearCall& call, int64_t panel, int64_t depth, int64_t stride, int count, float* scales,
                      float* middles) {
  const int middle_code = 1 << (call.bits - 1);
  each_row<Type>(call, call.fine.scales, call.coarse.scales, panel, depth, stride, count,
                 [=](int at, Floats scale) { store(scales + at, scale); });
  if (!middles || !call.fine.offsets) return;
  each_row<Type>(call, call.fine.offsets, call.coarse.offsets, panel, depth, stride, count, [=](int at, Floats offset) {
    store(middles + at, fma(load(scales + at), splat(middle_code), offset));
  });
}

ALWAYS_INLINE void decode_zeros(const LinearCall& call, int64_t panel, int64_t depth, int64_t stride, int count,
                                const float* scales, float* middles) {
  const int middle_code = 1 << (call.bits - 1);
  GroupCursor cursor(call.fine, panel, depth);
  for (int row = 0; row < count; ++row) {
    const uint8_t* zeros = call.zeros + cursor.index * kPanel;
    prefetch(zeros, kScalesAheadBytes);
    UNROLLED for (int at = 0; at < kPanel; at += kLanes) {
      const Floats steps = to_floats(middle_code - widen_bytes(zeros + at));
      store(middles + row * kPanel + at, steps * load(scales + row * kPanel + at));
    }
    if ((cursor.depths_left -= stride) == 0) ++cursor.index, cursor.depths_left = call.fine.group;
  }
}

// Writes [count, kPanel] scales, for `depth` and then every `stride` depths. The stride divides the group.
//
// A weight is its code less the middle code, times its scale, plus the middle code's weight. That last term is zero
// unless the matrix has zero points or offsets, and then it is written to `middles`, which is shaped like the scales.
__attribute__((noinline)) void decode_scales(const LinearCall& call, int64_t panel, int64_t depth, int64_t stride,
                                             int count, float* scales, float* middles) {
  using T = ScaleType;  // The decoders are in its order.
  static constexpr decltype(&decode_scales) kDecoders[] = {
      decode_scales_of<T::kFloat32>, decode_scales_of<T::kBfloat16>, decode_scales_of<T::kFloat16>,
      decode_scales_of<T::kE8m0>,    decode_scales_of<T::kE4m3>,     decode_scales_of<T::kInt8>};
  kDecoders[int(call.fine.type)](call, panel, depth, stride, count, scales, middles);
  if (middles && call.zeros) decode_zeros(call, panel, depth, stride, count, scales, middles);
}

}  // namespace
}  // namespace engine
