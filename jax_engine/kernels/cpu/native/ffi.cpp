// What the library exports: the XLA handlers, and the instruction sets that this processor can run.
// Only this file includes XLA's headers, which compile slowly.
#include <sys/mman.h>
#ifdef __linux__
#include <sys/auxv.h>
#endif

#include <cstring>
#include <string_view>

#include "calls.h"
#include "interleave.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace engine {
namespace {

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;
using Bytes = ffi::Buffer<ffi::U8>;
using Flags = ffi::Buffer<ffi::PRED>;
using ffi::AnyBuffer;
using ffi::Result;

const Kernels* find_kernels(std::string_view name) {
#if defined(__linux__) && defined(__x86_64__)
  static const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  static const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                                 __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  static const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  static const bool has_bf16 = has_vnni && __builtin_cpu_supports("avx512bf16");
  if (name == "avx512_bf16" && has_bf16) return &avx512_bf16;
  if (name == "avx512_vnni" && has_vnni) return &avx512_vnni;
  if (name == "avx512" && has_avx512) return &avx512;
  if (name == "avx2" && has_avx2) return &avx2;
#elif defined(__linux__) && defined(__aarch64__)
  static const bool has_dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  if (name == "neon_dotprod" && has_dotprod) return &neon_dotprod;
#endif
  return name == "portable" ? &portable : nullptr;
}

template <class Call>
ffi::Error run(void (*Kernels::*kernel)(const Call&, int), const Call& call, std::string_view set, int32_t threads) {
  const Kernels* kernels = find_kernels(set);
  if (!kernels) return ffi::Error::InvalidArgument("this processor lacks the instruction set " + std::string(set));
  (kernels->*kernel)(call, threads);
  return ffi::Error::Success();
}

// An absent operand is passed as an empty array.
template <class T, class Buffer>
T* optional(const Buffer& buffer) {
  return buffer.element_count() ? static_cast<T*>(buffer.untyped_data()) : nullptr;
}

ScaleType scale_type(ffi::DataType type) {
  switch (type) {
    case ffi::U16: return ScaleType::kBfloat16;  // See _stored_as in panels.py.
    case ffi::F16: return ScaleType::kFloat16;
    case ffi::F8E8M0FNU: return ScaleType::kE8m0;
    case ffi::F8E4M3FN: return ScaleType::kE4m3;
    case ffi::S8: return ScaleType::kInt8;
    default: return ScaleType::kFloat32;
  }
}

ScaleLevel scale_level(AnyBuffer scales, AnyBuffer offsets, int32_t group) {
  if (!scales.element_count()) return {};
  const int64_t groups = scales.dimensions().last(3)[0];
  return {scales.untyped_data(), optional<void>(offsets), scale_type(scales.element_type()), group, groups};
}

// The operands are the choices, the narrow rows, and then each matrix's stack.
Addends addends(ffi::RemainingArgs operands, int32_t rank, int32_t first_matrix) {
  const Floats narrow = *operands.get<Floats>(1);
  Addends addends{};
  addends.choices = operands.get<Ints>(0)->typed_data();
  addends.narrow = narrow.typed_data(), addends.width = narrow.dimensions()[1];
  addends.rank = rank, addends.first = first_matrix;
  for (size_t i = 2; i < operands.size(); ++i) {
    const AnyBuffer stack = *operands.get<AnyBuffer>(i);
    addends.count = stack.dimensions()[0], addends.is_bfloat16 = stack.element_type() != ffi::F32;
    addends.stacks[i - 2] = {stack.untyped_data(), stack.dimensions()[1]};
  }
  return addends;
}

ffi::Error linear(std::string_view set, int32_t threads, Ints counts, Ints assignments, Floats inputs,
                  AnyBuffer values, ffi::Buffer<ffi::S8> table, AnyBuffer scales, AnyBuffer offsets,
                  AnyBuffer coarse_scales, AnyBuffer coarse_offsets, Bytes zeros, Ints order, Floats bias,
                  ffi::RemainingArgs adapters, int32_t rank, int32_t first_matrix, int32_t bits, bool floats,
                  int32_t group, int32_t coarse_group, int32_t activation, float limit, bool gated,
                  ffi::RemainingRets outputs) {
  LinearCall call{};
  const auto shape = values.dimensions().last(5);
  call.inputs = inputs.typed_data(), call.depth = inputs.dimensions()[1];
  call.counts = counts.typed_data(), call.assignments = optional<int32_t>(assignments);
  call.repeats = call.assignments ? assignments.element_count() / inputs.dimensions()[0] : 1;
  call.experts = counts.element_count(), call.panels = shape[0], call.blocks = shape[1];
  call.bits = bits, call.values = values.untyped_data(), call.floats = floats;
  call.table = optional<int8_t>(table);
  call.fine = scale_level(scales, offsets, group);
  call.coarse = scale_level(coarse_scales, coarse_offsets, coarse_group);
  call.zeros = optional<uint8_t>(zeros), call.order = optional<int32_t>(order);
  call.bias = optional<float>(bias), call.activation = Activation(activation), call.gated = gated;
  call.limit = limit;
  if (outputs.size() > kMaxOutputs) return ffi::Error::InvalidArgument("too many matrices in one linear call");
  for (size_t i = 0; i < outputs.size(); ++i) {
    Result<Floats> output = *outputs.get<Floats>(i);
    call.outputs[i] = {output->typed_data(), output->dimensions()[1]};
  }
  if (adapters.size() > 2 + kMaxOutputs) return ffi::Error::InvalidArgument("too many addends in one linear call");
  if (!adapters.empty()) call.addends = addends(adapters, rank, first_matrix);
  return run(&Kernels::linear, call, set, threads);
}

ffi::Error quantize(std::string_view set, int32_t threads, AnyBuffer weights, Floats importance, Floats peak_codes,
                    int32_t bits, Result<Bytes> codes, Result<Floats> scales) {
  if (peak_codes.element_count() % kCandidatesAtOnce) return ffi::Error::InvalidArgument("peak codes come in fours");
  QuantizeCall call{};
  call.weights = weights.untyped_data(), call.is_bfloat16 = weights.element_type() == ffi::BF16;
  call.importance = importance.typed_data();
  call.peak_codes = peak_codes.typed_data(), call.candidates = peak_codes.element_count();
  call.rows = weights.dimensions()[0], call.columns = weights.dimensions()[1], call.bits = bits;
  call.codes = codes->typed_data(), call.scales = scales->typed_data();
  return run(&Kernels::quantize, call, set, threads);
}

ffi::Error route(std::string_view set, int32_t threads, Ints live, Floats logits, Floats bias, bool renormalized,
                 int32_t groups, int32_t top_groups, Result<Ints> choices, Result<Floats> weights) {
  RouteCall call{};
  call.logits = logits.typed_data(), call.tokens = *live.typed_data(), call.experts = logits.dimensions()[1];
  call.top = choices->dimensions()[1], call.renormalized = renormalized;
  call.bias = optional<float>(bias), call.groups = groups, call.top_groups = top_groups;
  call.choices = choices->typed_data(), call.weights = weights->typed_data();
  return run(&Kernels::route, call, set, threads);
}

ffi::Error sort_by_expert(std::string_view set, int32_t threads, Ints live, Ints choices, Result<Ints> sorted,
                          Result<Ints> counts, Result<Flags> served) {
  SortCall call{};
  call.choices = choices.typed_data(), call.rows = choices.element_count(), call.experts = counts->element_count();
  call.live_rows = *live.typed_data() * choices.dimensions()[1];
  call.sorted = sorted->typed_data(), call.counts = counts->typed_data(), call.served = served->typed_data();
  return run(&Kernels::sort_by_expert, call, set, threads);
}

ffi::Error combine(std::string_view set, int32_t threads, Ints live, Floats outputs, Floats weights, Flags served,
                   Result<Floats> sums) {
  CombineCall call{};
  call.outputs = outputs.typed_data(), call.weights = weights.typed_data(), call.served = served.typed_data();
  call.tokens = *live.typed_data(), call.top = outputs.dimensions()[1], call.width = outputs.dimensions()[2];
  call.sums = sums->typed_data();
  return run(&Kernels::combine, call, set, threads);
}

ffi::Error norm(std::string_view set, int32_t threads, Ints live, Floats inputs, Floats update, Floats weight,
                Floats bias, float epsilon, float update_scale, float weight_offset, bool centred,
                Result<Floats> normed, Result<Floats> updated) {
  NormCall call{};
  call.inputs = inputs.typed_data(), call.update = optional<float>(update);
  call.weight = weight.typed_data(), call.bias = optional<float>(bias), call.width = weight.element_count();
  call.rows = *live.typed_data() * (inputs.element_count() / inputs.dimensions()[0] / call.width);
  call.epsilon = epsilon, call.update_scale = update_scale, call.weight_offset = weight_offset, call.centred = centred;
  call.normed = normed->typed_data(), call.updated = optional<float>(*updated);
  return run(&Kernels::norm, call, set, threads);
}

ffi::Error gated_norm(std::string_view set, int32_t threads, Ints live, Floats inputs, Floats gates, Floats weight,
                      float epsilon, bool gate_first, Result<Floats> outputs) {
  GatedNormCall call{};
  call.inputs = inputs.typed_data(), call.gates = gates.typed_data(), call.weight = weight.typed_data();
  call.tokens = *live.typed_data(), call.groups = inputs.dimensions()[1], call.size = inputs.dimensions()[2];
  call.epsilon = epsilon, call.gate_first = gate_first, call.outputs = outputs->typed_data();
  return run(&Kernels::gated_norm, call, set, threads);
}

// The last operands and results are the pool and, for int8, its scales.
ffi::Error attend(std::string_view set, int32_t threads, Floats queries, Floats keys, Floats values, Floats rotation,
                  Floats sinks, Ints positions, Ints starts, Ints page_table, Ints horizons, ffi::RemainingArgs,
                  float scale, int32_t window, int32_t pool_type, Result<Floats> outputs,
                  ffi::RemainingRets pool_arrays) {
  Result<AnyBuffer> pool = *pool_arrays.get<AnyBuffer>(0);
  AttentionCall call{};
  call.queries = queries.typed_data(), call.keys = optional<float>(keys), call.values = optional<float>(values);
  call.sinks = optional<float>(sinks), call.half = rotation.dimensions()[2];
  call.rotation = rotation.typed_data(), call.positions = positions.typed_data(), call.starts = starts.typed_data();
  call.page_table = page_table.typed_data();
  call.horizons = horizons.element_count() ? horizons.typed_data() : call.positions;
  call.sequences = page_table.dimensions()[0], call.table_width = page_table.dimensions()[1];
  call.heads = queries.dimensions()[1], call.kv_heads = pool->dimensions()[1];
  call.head_size = queries.dimensions()[2], call.value_size = outputs->dimensions()[2];
  call.pool_type = PoolType(pool_type), call.pool = pool->untyped_data();
  if (pool_arrays.size() > 1) call.scales = (*pool_arrays.get<ffi::Buffer<ffi::U16>>(1))->typed_data();
  call.strips_per_page = pool->dimensions()[2], call.latent = pool->dimensions()[3] == 1;
  call.scale = scale, call.window = window, call.outputs = outputs->typed_data();
  return run(&Kernels::attend, call, set, threads);
}

BidirectionalCall bidirectional_call(Floats queries, Floats keys, Floats values, float scale, Result<Floats> outputs) {
  BidirectionalCall call{};
  call.queries = queries.typed_data(), call.keys = keys.typed_data(), call.values = values.typed_data();
  call.heads = queries.dimensions()[1], call.head_size = queries.dimensions()[2];
  call.scale = scale, call.outputs = outputs->typed_data();
  return call;
}

ffi::Error attend_bidirectional(std::string_view set, int32_t threads, Floats queries, Floats keys, Floats values,
                                Ints starts, float scale, Result<Floats> outputs) {
  BidirectionalCall call = bidirectional_call(queries, keys, values, scale, outputs);
  call.starts = starts.typed_data(), call.sequences = starts.element_count() - 1;
  return run(&Kernels::attend_bidirectional, call, set, threads);
}

ffi::Error attend_block(std::string_view set, int32_t threads, Floats queries, Floats keys, Floats values, Ints live,
                        Ints live_keys, float scale, bool rounds, Result<Floats> outputs, Result<Floats> log_totals) {
  BidirectionalCall call = bidirectional_call(queries, keys, values, scale, outputs);
  const int32_t starts[] = {0, *live.typed_data()};
  call.starts = starts, call.sequences = 1, call.live_keys = *live_keys.typed_data();
  call.rounds = rounds, call.log_totals = log_totals->typed_data();
  return run(&Kernels::attend_bidirectional, call, set, threads);
}

States states_of(Floats pool, Ints starts, Ints reads, Ints writes) {
  States states{};
  states.pool = pool.typed_data(), states.slots = pool.dimensions()[0];
  states.slot_floats = pool.element_count() / states.slots, states.sequences = reads.element_count();
  states.starts = starts.typed_data(), states.reads = reads.typed_data(), states.writes = writes.typed_data();
  return states;
}

// The operands are the inputs, weights and bias of each part in turn.
ffi::Error convolve(std::string_view set, int32_t threads, Floats, Ints starts, Ints reads, Ints writes,
                    ffi::RemainingArgs operands, int32_t activation, Result<Floats> pool, ffi::RemainingRets outputs) {
  std::vector<ConvolutionCall::Part> parts;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto operand = [&](size_t place) { return *operands.get<Floats>(3 * i + place); };
    parts.push_back({operand(0).typed_data(), operand(1).typed_data(), optional<float>(operand(2)),
                     (*outputs.get<Floats>(i))->typed_data(), operand(0).dimensions()[1]});
  }
  ConvolutionCall call{};
  call.parts = parts.data(), call.part_count = parts.size();
  call.taps = pool->dimensions()[1] + 1, call.channels = pool->dimensions()[2];
  call.activation = Activation(activation), call.states = states_of(*pool, starts, reads, writes);
  return run(&Kernels::convolve, call, set, threads);
}

ffi::Error recur(std::string_view set, int32_t threads, Floats, Ints starts, Ints reads, Ints writes, Floats queries,
                 Floats keys, Floats values, Floats steps, Floats strengths, Floats log_decay, Floats step_bias,
                 Floats skip, Result<Floats> pool, Result<Floats> outputs) {
  RecurrenceCall call{};
  call.queries = queries.typed_data(), call.keys = keys.typed_data(), call.values = values.typed_data();
  call.steps = steps.typed_data(), call.strengths = optional<float>(strengths);
  call.log_decay = log_decay.typed_data(), call.step_bias = step_bias.typed_data(), call.skip = optional<float>(skip);
  call.key_heads = keys.dimensions()[1], call.key_size = keys.dimensions()[2];
  call.heads = values.dimensions()[1], call.value_size = values.dimensions()[2];
  call.states = states_of(*pool, starts, reads, writes), call.outputs = outputs->typed_data();
  return run(&Kernels::recur, call, set, threads);
}

ffi::Error sample(std::string_view set, int32_t threads, Ints live, Floats logits, Ints options,
                  ffi::Buffer<ffi::U32> allowed, Ints bias_ids, Floats bias_values, Ints history, Ints history_pages,
                  bool processed_logprobs, Result<Ints> tokens, Result<Flags> valid,
                  Result<Floats> logprobs, Result<Ints> ranks, Result<Ints> top_ids, Result<Floats> top_logprobs) {
  if (options.dimensions()[1] * sizeof(int32_t) != sizeof(SamplingOptions))
    return ffi::Error::InvalidArgument("SamplingOptions differs between kernels/interface.py and native/calls.h");
  SampleCall call{};
  call.logits = logits.typed_data(), call.rows = *live.typed_data(), call.vocabulary = logits.dimensions()[1];
  call.options = reinterpret_cast<const SamplingOptions*>(options.typed_data()), call.allowed = allowed.typed_data();
  call.history = history.typed_data(), call.page_size = history.dimensions()[1];
  call.history_pages = history_pages.typed_data(), call.pages_per_row = history_pages.dimensions()[1];
  call.bias_ids = bias_ids.typed_data(), call.bias_values = bias_values.typed_data();
  call.bias_width = bias_ids.dimensions()[1], call.top_count = top_ids->dimensions()[1];
  call.processed_logprobs = processed_logprobs, call.tokens = tokens->typed_data(), call.valid = valid->typed_data();
  call.logprobs = logprobs->typed_data(), call.ranks = ranks->typed_data();
  call.top_ids = top_ids->typed_data(), call.top_logprobs = top_logprobs->typed_data();
  // Tokens may be fed back on the device, so even a padding row holds a real one.
  std::fill_n(call.tokens, tokens->element_count(), 0);
  return run(&Kernels::sample, call, set, threads);
}

// Huge pages save most of the TLB misses of a thread that streams through the array. It loses its contents.
void use_huge_pages(const AnyBuffer& array) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(array.untyped_data());
  const uintptr_t first = (start + kHugePage - 1) / kHugePage, end = (start + array.size_bytes()) / kHugePage;
  if (first < end) {
    // The allocator may hand out memory that already has small pages, and those would stay.
    for (int advice : {MADV_DONTNEED, MADV_HUGEPAGE})
      madvise(reinterpret_cast<void*>(first * kHugePage), (end - first) * kHugePage, advice);
  }
#endif
}

// The system commits the array's memory only when it is first written.
ffi::Error allocate(std::string_view, int32_t, Result<AnyBuffer> array) {
  use_huge_pages(*array);
  return ffi::Error::Success();
}

ffi::Error pack(std::string_view, int32_t threads, ffi::RemainingArgs parts, int32_t panels, int32_t blocks,
                int32_t words, bool gated, Result<AnyBuffer> result) {
  InterleaveCall call{};
  for (size_t i = 0; i < parts.size(); ++i) {
    const AnyBuffer part = *parts.get<AnyBuffer>(i);
    call.parts.push_back({static_cast<const char*>(part.untyped_data()), part.dimensions().last(2)[0]});
    call.row_bytes = part.dimensions().back() * ffi::ByteWidth(part.element_type());
  }
  call.panels = panels, call.blocks = blocks, call.words = words, call.gated = gated;
  call.experts = result->element_count() / (call.panels * blocks * words * kPanel);
  call.result = result->untyped_data();
  use_huge_pages(*result);
  const size_t width = ffi::ByteWidth(result->element_type());
  (width == 4 ? interleave<uint32_t> : width == 2 ? interleave<uint16_t> : interleave<uint8_t>)(call, threads);
  return ffi::Error::Success();
}

auto bind() { return ffi::Ffi::Bind().Attr<std::string_view>("instruction_set").Attr<int32_t>("threads"); }

}  // namespace

EXPORT XLA_FFI_Error* jax_engine_linear(XLA_FFI_CallFrame* frame) {
  static auto* handler = bind().Arg<Ints>().Arg<Ints>().Arg<Floats>().Arg<AnyBuffer>().Arg<ffi::Buffer<ffi::S8>>()
      .Arg<AnyBuffer>().Arg<AnyBuffer>().Arg<AnyBuffer>().Arg<AnyBuffer>().Arg<Bytes>().Arg<Ints>().Arg<Floats>()
      .RemainingArgs().Attr<int32_t>("rank").Attr<int32_t>("first_matrix")
      .Attr<int32_t>("bits").Attr<bool>("floats").Attr<int32_t>("group").Attr<int32_t>("coarse_group")
      .Attr<int32_t>("activation").Attr<float>("limit").Attr<bool>("gated").RemainingRets().To(linear).release();
  return handler->Call(frame);
}

EXPORT XLA_FFI_Error* jax_engine_quantize(XLA_FFI_CallFrame* frame) {
  static auto* handler = bind().Arg<AnyBuffer>().Arg<Floats>().Arg<Floats>().Attr<int32_t>("bits")
      .Ret<Bytes>().Ret<Floats>().To(quantize).release();
  return handler->Call(frame);
}

EXPORT XLA_FFI_Error* jax_engine_route(XLA_FFI_CallFrame* frame) {
  static auto* handler = bind().Arg<Ints>().Arg<Floats>().Arg<Floats>().Attr<bool>("renormalized")
      .Attr<int32_t>("groups").Attr<int32_t>("top_groups").Ret<Ints>().Ret<Floats>().To(route).release();
  return handler->Call(frame);
}

EXPORT XLA_FFI_Error* jax_engine_sort_by_expert(XLA_FFI_CallFrame* frame) {
  static auto* handler = bind().Arg<Ints>().Arg<Ints>()
      .Ret<Ints>().Ret<Ints>().Ret<Flags>().To(sort_by_expert).release();
  return handler->Call(frame);
}

EXPORT XLA_FFI_Error* jax_engine_combine(XLA_FFI_CallFrame* frame) {
  static auto* handler = bind().Arg<Ints>().Arg<Floats>().Arg<Floats>().Arg<Flags>()
      .Ret<Floats>().To(combine).release();
  return handler->Call(frame);
}

EXPORT XLA_FFI_Error* jax_engine_norm(XLA_FFI_CallFrame* frame) {
  static auto* handler = bind().Arg<Ints>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
      .Attr<float>("epsilon").Attr<float>("update_scale").Attr<float>("weight_offset").Attr<bool>("centred")
      .Ret<Floats>().Ret<Floats>().To(norm).release();
  return handler->Call(frame);
}

EXPORT XLA_FFI_Error* jax_engine_attend(XLA_FFI_CallFrame* frame) {
  static auto* handler = bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
      .Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().RemainingArgs().Attr<float>("scale").Attr<int32_t>("window")
      .Attr<int32_t>("pool_type").Ret<Floats>().RemainingRets().To(attend).release();
  return handler->Call(frame);
}

EXPORT XLA_FFI_Error* jax_engine_attend_bidirectional(XLA_FFI_CallFrame* frame) {
  static auto* handler = bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Ints>().Attr<float>("scale")
      .Ret<Floats>().To(attend_bidirectional).release();
  return handler->Call(frame);
}

EXPORT XLA_FFI_Error* jax_engine_attend_block(XLA_FFI_CallFrame* frame) {
  static auto* handler = bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Ints>().Arg<Ints>().Attr<float>("scale")
      .Attr<bool>("rounds").Ret<Floats>().Ret<Floats>().To(attend_block).release();
  return handler->Call(frame);
}

EXPORT XLA_FFI_Error* jax_engine_gated_norm(XLA_FFI_CallFrame* frame) {
  static auto* handler = bind().Arg<Ints>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
      .Attr<float>("epsilon").Attr<bool>("gate_first").Ret<Floats>().To(gated_norm).release();
  return handler->Call(frame);
}

EXPORT XLA_FFI_Error* jax_engine_convolve(XLA_FFI_CallFrame* frame) {
  static auto* handler = bind().Arg<Floats>().Arg<Ints>().Arg<Ints>().Arg<Ints>().RemainingArgs()
      .Attr<int32_t>("activation").Ret<Floats>().RemainingRets().To(convolve).release();
  return handler->Call(frame);
}

EXPORT XLA_FFI_Error* jax_engine_recur(XLA_FFI_CallFrame* frame) {
  static auto* handler = bind().Arg<Floats>().Arg<Ints>().Arg<Ints>().Arg<Ints>()
      .Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
      .Ret<Floats>().Ret<Floats>().To(recur).release();
  return handler->Call(frame);
}

EXPORT XLA_FFI_Error* jax_engine_sample(XLA_FFI_CallFrame* frame) {
  static auto* handler = bind().Arg<Ints>().Arg<Floats>().Arg<Ints>().Arg<ffi::Buffer<ffi::U32>>()
      .Arg<Ints>().Arg<Floats>().Arg<Ints>().Arg<Ints>().Attr<bool>("processed_logprobs")
      .Ret<Ints>().Ret<Flags>().Ret<Floats>().Ret<Ints>().Ret<Ints>().Ret<Floats>()
      .To(sample).release();
  return handler->Call(frame);
}

EXPORT XLA_FFI_Error* jax_engine_allocate(XLA_FFI_CallFrame* frame) {
  static auto* handler = bind().Ret<AnyBuffer>().To(allocate).release();
  return handler->Call(frame);
}

EXPORT XLA_FFI_Error* jax_engine_pack(XLA_FFI_CallFrame* frame) {
  static auto* handler = bind().RemainingArgs().Attr<int32_t>("panels").Attr<int32_t>("blocks").Attr<int32_t>("words")
      .Attr<bool>("gated").Ret<AnyBuffer>().To(pack).release();
  return handler->Call(frame);
}

EXPORT bool jax_engine_supports(const char* set) { return find_kernels(set) != nullptr; }

EXPORT const char* jax_engine_source_hash() { return SOURCE_HASH; }

}  // namespace engine
