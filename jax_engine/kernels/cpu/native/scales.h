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

// Reads one group's scales or offsets, for a panel's columns. `index` counts groups from the start of the array.
// Those of float8_e4m3fn come out divided by kE4m3Factor.
template <ScaleType Type>
ALWAYS_INLINE void read_group(const void* array, int64_t index, Floats (&to)[kPanelVectors]) {
  constexpr int kBytes = bytes_of(Type);
  const uint8_t* group = static_cast<const uint8_t*>(array) + index * kPanel * kBytes;
  UNROLLED for (int at = 0; at < kPanel * kBytes; at += kCacheLine) prefetch(group, kScalesAheadBytes + at);
  uint16_t halves[kPanel];
  if constexpr (Type == ScaleType::kE4m3) {
    UNROLLED for (int at = 0; at < kPanel; at += kHalfLanes) store(halves + at, e4m3_as_float16(group + at));
    asm volatile("" : "+m"(halves));  // See widen_float16.
  }
  UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
    const uint8_t* from = group + v * kLanes * kBytes;
    if constexpr (Type == ScaleType::kFloat32) to[v] = load(from);
    if constexpr (Type == ScaleType::kBfloat16) to[v] = widen_bfloat16(from);
    if constexpr (Type == ScaleType::kFloat16) to[v] = widen_float16(from);
    if constexpr (Type == ScaleType::kE8m0) to[v] = widen_e8m0(from);
    if constexpr (Type == ScaleType::kE4m3) to[v] = widen_float16(halves + v * kLanes);
    if constexpr (Type == ScaleType::kInt8) to[v] = to_floats(widen_signed_bytes(from));
  }
}

// Some consecutive groups of one panel.
struct Groups {
  int64_t panel;
  uint32_t first, count;
};

// Calls write(at, values) with the groups' fine scales or offsets, each times its coarse one.
template <ScaleType Type, class Write>
ALWAYS_INLINE void each_vector(const LinearCall& call, const void* fine, const void* coarse, Groups groups,
                               Write write) {
  const uint32_t per_coarse = coarse ? uint32_t(call.coarse.group) / uint32_t(call.fine.group) : call.fine.groups;
  const int64_t first_fine = groups.panel * call.fine.groups + groups.first;
  int64_t coarse_index = groups.panel * call.coarse.groups + groups.first / per_coarse;
  for (int64_t row = 0, end = per_coarse - groups.first % per_coarse; row < groups.count; end += per_coarse) {
    Floats factors[kPanelVectors];
    if (!coarse) {
      UNROLLED for (Floats& factor : factors) factor = splat(1);
    } else if (call.coarse.type == ScaleType::kFloat16) {
      read_group<ScaleType::kFloat16>(coarse, coarse_index++, factors);
    } else {
      read_group<ScaleType::kFloat32>(coarse, coarse_index++, factors);
    }
    if constexpr (Type == ScaleType::kE4m3) {
      UNROLLED for (Floats& factor : factors) factor *= kE4m3Factor;
    }
    for (const int64_t stop = smaller(end, groups.count); row < stop; ++row) {
      Floats values[kPanelVectors];
      read_group<Type>(fine, first_fine + row, values);
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) write(row * kPanel + v * kLanes, values[v] * factors[v]);
    }
  }
}

template <ScaleType Type>
void decode_scales_of(const LinearCall& call, Groups groups, float* scales, float* middles) {
  each_vector<Type>(call, call.fine.scales, call.coarse.scales, groups,
                    [=](int64_t at, Floats scale) { store(scales + at, scale); });
  if (!middles || !call.fine.offsets) return;
  const Floats middle_code = splat(1 << (call.bits - 1));
  each_vector<Type>(call, call.fine.offsets, call.coarse.offsets, groups, [=](int64_t at, Floats offset) {
    store(middles + at, fma(load(scales + at), middle_code, offset));
  });
}

// Writes the groups' scales as [count, kPanel].
//
// A weight is its code less the middle code, times its scale, plus the middle code's weight. That last term is zero
// unless the matrix has zero points or offsets, and then it is written to `middles`, which is shaped like the scales.
ALWAYS_INLINE void decode_scales(const LinearCall& call, Groups groups, float* scales, float* middles) {
  using T = ScaleType;  // The decoders are in its order.
  static constexpr void (*kDecoders[])(const LinearCall&, Groups, float*, float*) = {
      decode_scales_of<T::kFloat32>, decode_scales_of<T::kBfloat16>, decode_scales_of<T::kFloat16>,
      decode_scales_of<T::kE8m0>,    decode_scales_of<T::kE4m3>,     decode_scales_of<T::kInt8>};
  kDecoders[int(call.fine.type)](call, groups, scales, middles);
  if (!middles || !call.zeros) return;
  const int middle_code = 1 << (call.bits - 1);
  const uint8_t* zeros = call.zeros + (groups.panel * call.fine.groups + groups.first) * kPanel;
  for (int64_t at = 0; at < groups.count * kPanel; at += kLanes) {
    prefetch(zeros + at, kScalesAheadBytes);
    store(middles + at, to_floats(middle_code - widen_bytes(zeros + at)) * load(scales + at));
  }
}

}  // namespace
}  // namespace engine
