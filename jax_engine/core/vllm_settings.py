"""The settings of vLLM's engine that we do not have, and which of their values we accept.

A value is accepted if it cannot change an answer, or if it asks for what we do anyway. The settings that are always
refused are listed too, so that none is taken for a typing slip or for an abbreviation of one of ours.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from jax_engine.core import checks


@dataclass(frozen=True)
class VllmSetting:
    """What we accept for one setting. As in vLLM, None and an empty value leave it unset."""

    kind: type = str  # As a flag it takes one value, or none if this is `bool`, or several if it is `list`.
    harmless: tuple[object, ...] | None = ()  # None stands for every value.
    harmless_keys: tuple[str, ...] = ()  # A mapping with only these keys is accepted too.
    advice: str = ""

    def problem(self, name: str, value: object) -> str | None:
        """Why the value is refused, if it is. Free text is never shown, since it may hold a secret."""
        if self.harmless is None or value in (None, "", [], *self.harmless):
            return None
        if isinstance(value, Mapping) and value.keys() <= set(self.harmless_keys):
            return None
        advice = f"; {self.advice}" if self.advice else ""
        if self.kind is bool or not self.harmless:
            return f"{name} is not supported{advice}"
        accepted = " or ".join(map(checks.shown, self.harmless))
        return f"{name} {checks.shown(value)} is not supported, only {accepted}{advice}"


IGNORED = VllmSetting(harmless=None)
IGNORED_SWITCH = VllmSetting(bool, harmless=None)
IGNORED_LIST = VllmSetting(list, harmless=None)
REFUSED = VllmSetting()
REFUSED_SWITCH = VllmSetting(bool, harmless=(False,))


def only(*harmless: object, advice: str = "") -> VllmSetting:
    return VllmSetting(harmless=harmless, advice=advice)


def each(rule: VllmSetting, names: str) -> dict[str, VllmSetting]:
    return dict.fromkeys(names.split(), rule)


# These choose among vLLM's kernels, or tune its compiler, scheduler, loader and log.
_TUNING = {
    **each(
        IGNORED,
        """
        all2all_backend attention_backend attention_config compilation_config cpu_distributed_timeout_seconds
        gdn_prefill_backend guided_decoding_backend ir_op_priority jit_monitor_mode kda_decode_backend
        kda_prefill_backend kernel_config linear_backend long_prefill_token_threshold mamba_backend mamba_block_size
        mamba_cache_dtype mamba_cache_mode mamba_cache_philox_rounds mamba_config mamba_ssm_cache_dtype
        mamba_ssu_algorithm max_cudagraph_capture_size max_long_partial_prefills max_num_partial_prefills
        max_parallel_loading_workers max_seq_len_to_capture model_loader_extra_config moe_backend num_scheduler_steps
        optimization_level performance_mode prefill_schedule_interval prefix_cache_retention_interval
        prefix_caching_hash_algo prefix_match_unit pt_load_map_location renderer_num_workers replayssm_buffer_len
        safetensors_load_strategy safetensors_prefetch_block_size safetensors_prefetch_num_threads
        sparse_indexer_topk_backend stream_interval swap_space watermark
        """,
    ),
    **each(
        IGNORED_SWITCH,
        """
        aggregate_engine_logging allow_deprecated_quantization disable_cascade_attn disable_custom_all_reduce
        disable_hybrid_kv_cache_manager disable_log_requests disable_log_stats enable_chunked_prefill
        enable_cumem_allocator enable_ep_weight_filter enable_flashinfer_autotune enable_log_requests
        enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint enforce_eager jit_monitor_verbose
        kv_sharing_fast_prefill monokernel scheduler_reserve_full_isl use_replayssm use_tqdm_on_load
        """,
    ),
    **each(IGNORED_LIST, "cuda_graph_sizes cudagraph_capture_sizes"),
    **each(IGNORED_SWITCH, "fully_sharded_loras specialize_active_lora"),
    "max_cpu_loras": IGNORED,  # Every adapter that has a name stays in the host's memory.
    "enable_sleep_mode": IGNORED_SWITCH,  # An engine can always sleep.
    "trust_remote_code": IGNORED_SWITCH,  # No code from a model's folder is ever run.
    "code_revision": IGNORED,
}

# These tune vLLM's image encoder and its caches.
_MEDIA_TUNING = {
    **each(
        IGNORED,
        """
        mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_margin
        mm_encoder_fp8_scale_save_path mm_encoder_tp_mode mm_hasher_algorithm mm_processor_cache_gb
        mm_processor_cache_type mm_shm_cache_max_object_size_mb mm_tensor_ipc
        """,
    ),
    **each(IGNORED_SWITCH, "disable_chunked_mm_input disable_mm_preprocessor_cache skip_mm_profiling"),
}

_RESTATED = {
    **each(only(1), "decode_context_parallel_size pipeline_parallel_size prefill_context_parallel_size"),
    **each(only(1, advice="run replicas behind a gateway"), "data_parallel_size data_parallel_size_local"),
    **each(only(0), "cpu_offload_gb data_parallel_rank data_parallel_start_rank offload_group_size"),
    **each(only("auto", "hf"), "config_format tokenizer_mode"),
    "task": only("auto", "generate", advice="runner pooling gives embeddings and scores"),
    "lora_dtype": only("auto", advice="adapters have the model's dtype"),
    "data_parallel_backend": only("mp"),
    "device": only("auto", advice="JAX_PLATFORMS chooses the kind of device"),
    "distributed_executor_backend": only("mp", "uni"),
    "model_impl": only("auto", "vllm"),
    "scheduling_policy": only("fcfs", "priority"),
    "structured_outputs_config": VllmSetting(harmless_keys=("backend",), advice="only its key backend is accepted"),
}

_LACKING = {
    **each(
        REFUSED,
        """
        additional_config aux_output_config collect_detailed_traces cp_kv_cache_interleave_size cpu_offload_params
        custom_histogram_buckets data_parallel_address data_parallel_rpc_port dbo_decode_token_threshold
        dbo_prefill_token_threshold dcp_comm_backend dcp_kv_cache_interleave_size default_mm_loras device_ids
        diffusion_config dp_sync_interval ec_manager_config elastic_ep_max_dp_size engram_config
        eplb_config expert_placement_strategy fault_tolerance_config hf_config_path ignore_patterns io_processor_plugin
        kv_cache_dtype_skip_layers kv_cache_metrics_sample kv_events_config kv_offloading_backend kv_offloading_size
        log_config_file logging_config logits_processors lora_target_modules max_lora_cls_labels max_num_active_seqs
        max_num_queued_tokens max_num_scheduled_tokens media_io_kwargs mm_ipc_gpu_memory_gb mm_processor_device
        model_class_overrides model_weights numa_bind_cpus numa_bind_nodes offload_backend offload_num_in_group
        offload_params offload_prefetch_step otlp_traces_endpoint per_request_spec_decode_metrics profiler_config
        quantization_config reasoning_config reasoning_parser_plugin scheduler_cls shm_tensor_arena_slot_mb
        shm_tensor_arena_slots show_hidden_metrics_for_version sleep_mode_backend sleep_preserve_parameter_names
        ubatch_size video_pruning_method video_pruning_rate watchdog_config watermark_config weight_transfer_config
        worker_cls worker_extension_cls
        """,
    ),
    **each(
        REFUSED_SWITCH,
        """
        calculate_kv_scales checkpoint_prepare_on_startup cudagraph_metrics data_parallel_external_lb
        data_parallel_hybrid_lb data_parallel_multi_port_external_lb dcp_q_replicate disable_nccl_for_dp_synchronization
        disable_sliding_window enable_batch_sharded_sampling enable_dbo enable_elastic_ep enable_eplb
        enable_extensible_kv_cache enable_fault_tolerance enable_hc_sp enable_layerwise_nvtx_tracing
        enable_logging_iteration_details enable_mfu_metrics enable_mixed_moe_lora_format enable_mm_embeds
        enable_mm_processor_stats enable_moe_shared_loras enable_nccl_comm_suspend enable_prompt_embeds
        enable_return_routed_experts enable_shm_tensor_arena enable_tower_connector_lora enable_trace_replay
        fail_on_environ_validation interleave_mm_strings kv_cache_metrics
        long_prefill_token_threshold_adaptive mm_device_do_normalize mm_encoder_only numa_bind ray_workers_use_nsight
        return_sampling_mask skip_tokenizer_init sleep_mode_offload_cudagraph swa_bounded_replay
        tokens_only use_fp64_gumbel
        """,
    ),
    "kv_transfer_config": only(advice="our workers hand pages only to each other, given a kv_transfer_secret"),
    "num_gpu_blocks_override": only(advice="kv_cache_tokens sets the size of the pool"),
}

VLLM_SETTINGS = _TUNING | _MEDIA_TUNING | _RESTATED | _LACKING
