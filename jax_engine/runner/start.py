"""Starts a runner from settings and a model's folder: it chooses the mesh and back end, loads, and sizes the cache."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jax_engine.core.config import EngineConfig
from jax_engine.core.images import CropFormat, ImageLimits
from jax_engine.core.limits import Limits
from jax_engine.core.plan import pack_bits
from jax_engine.kernels.check.self_check import self_checked
from jax_engine.kernels.choose import choose_backend
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.decoder import Decoder
from jax_engine.model.families import read_architecture
from jax_engine.model.mixers.interface import CacheGroupName, PoolLayout
from jax_engine.runner.adapters import AdapterStore, SlotLayout
from jax_engine.runner.cache_format import CacheFormat
from jax_engine.runner.cluster.devices import agreed_pool, shared_devices
from jax_engine.runner.cluster.hosts import Hosts
from jax_engine.runner.cluster.mirror import LeadingRunner
from jax_engine.runner.compilation_cache import use_compilation_cache
from jax_engine.runner.image_encoder import EncoderRunner
from jax_engine.runner.invariance import require_batch_invariance
from jax_engine.runner.kernel_shapes import kernel_shapes
from jax_engine.runner.memory import TOKEN_BYTES, CacheSizes, Memory, MemoryNeeds, size_cache, spare_bytes, step_tokens
from jax_engine.runner.programs import Programs, cache_group
from jax_engine.runner.runner import Runner
from jax_engine.runner.step_memory import compiled_step_bytes, estimated_step_bytes
from jax_engine.runner.weights import WeightStore
from jax_engine.weights.folder import ModelFolder
from jax_engine.weights.kv_scales import CONFIG_KEY
from jax_engine.weights.loading import Checkpoint, weight_bytes
from jax_engine.weights.placement.mesh import make_mesh
from jax_engine.weights.placement.place import bytes_per_device, placed_shapes
from jax_engine.weights.quantization.rounding import RoundedCheckpoint
from jax_engine.weights.sources.choose import open_weights
from jax_engine.weights.sources.hugging_face import HuggingFaceCheckpoint
from jax_engine.weights.sources.saved import SavedCheckpoint
from jax_engine.weights.sources.update import check_complete, read_update
from jax_engine.weights.towers import tower_fault

logger = logging.getLogger(__name__)

# Reads the first adapters of an unfilled decoder, and returns the rank that the slots must have.
StartAdapters = Callable[[Decoder], int]


def _choose_dtype(config: EngineConfig, folder: ModelFolder, device: jax.Device) -> str:
    if config.dtype != "auto":
        return config.dtype
    if folder.merged_config.get("dtype") not in (None, "float32"):
        return "bfloat16"
    if device.platform != "gpu":
        return "float32"
    advice = "Set dtype to float32 to keep all of their bits."
    logger.info("Running %s's float32 weights in bfloat16, which a GPU multiplies far faster. %s", config.model, advice)
    return "bfloat16"


def _kv_scales(folder: ModelFolder, checkpoint: Checkpoint) -> Mapping[str, object]:
    if (in_config := folder.config.get(CONFIG_KEY)) is not None:
        return ConfigFields(in_config, f"{CONFIG_KEY} in config.json").values
    checkpoint = checkpoint.floats if isinstance(checkpoint, RoundedCheckpoint) else checkpoint
    return checkpoint.kv_scales if isinstance(checkpoint, HuggingFaceCheckpoint) else {}


class _StartingModel:
    """A model during start-up. Until `load`, only the checkpoint's headers are read."""

    def __init__(
        self,
        config: EngineConfig,
        folder: ModelFolder,
        devices: Sequence[jax.Device],
        weights: object = None,
        is_draft: bool = False,
        start_adapters: StartAdapters | None = None,
        crop_format: CropFormat | None = None,
    ) -> None:
        self.config = config
        self.architecture = read_architecture(folder.config, config.max_model_len, pools=config.runner == "pooling")
        if is_draft and self.architecture.is_recurrent:
            raise ValueError(
                f"the draft model {config.model} has recurrent layers ({self.architecture.family}), which is not "
                "supported; use a draft model that has only attention, or the method ngram"
            )
        # A draft model has the page ids of the target's full group. A window that no sequence can pass frees no page.
        longest = config.max_model_len or self.architecture.max_length
        self.window = 0 if is_draft or self.architecture.window >= longest else self.architecture.window
        self.mesh = make_mesh(self.architecture, config.tensor_parallel_size, config.enable_expert_parallel, devices)
        self.device = self.mesh.local_devices[0]
        self.dtype = _choose_dtype(config, folder, self.device)
        self._crop_format = crop_format
        self._why_text_only: str | None = None
        self.decoder = self._with_image_encoder(folder, weights) or Decoder(self.architecture, jnp.dtype(self.dtype))
        self.architecture = self.decoder.architecture
        self.config = config = self._with_room_for_a_crop(config)
        self.backend = choose_backend(config.kernel_backend, self.device, config.batch_invariant)
        self._check_invariance()
        self._given = None if weights is None else read_update(self.decoder, weights)
        if self._given:
            check_complete(self.decoder, self._given)
            is_quantized = "quantization_config" in folder.merged_config
            if is_quantized or (folder.is_saved and SavedCheckpoint(folder).quantization):
                raise ValueError("weights cannot stand in for a quantised checkpoint; load it, then update_weights")
        use_dummy_weights = config.load_format == "dummy" or weights is not None
        self.source = open_weights(folder, self.decoder, config.quantization, use_dummy_weights)
        if self.mesh.is_multi_process and isinstance(self.source.checkpoint, HuggingFaceCheckpoint):
            self.source.checkpoint.reads_lazily = not self.source.quantization
        expert_parallel = config.enable_expert_parallel
        quantization = self.source.quantization
        self.slots = None
        if start_adapters:
            rank = start_adapters(self.decoder)
            self.slots = SlotLayout(self.decoder, self.backend, self.mesh, expert_parallel, rank, config.max_loras)
        self.store = WeightStore(self.decoder, self.backend, self.mesh, expert_parallel, quantization)
        self.store.kv_scales = _kv_scales(folder, self.source.checkpoint)
        self.cache = CacheFormat.of(config, self.dtype, self.architecture, self.store.kv_scales)
        self.weight_bytes = self.source.expected_bytes // self.mesh.size  # on each device
        if self.device.platform != "cpu" and (self.source.bits or not self.source.quantization):
            placed = placed_shapes(self.decoder, self.backend, self.mesh, self.source.bits, expert_parallel)
            self.weight_bytes = bytes_per_device(placed)  # This is exact, but slower to find.
        self._processed_logprobs = config.logprobs_mode == "processed_logprobs"
        self._programs: dict[CacheSizes, Programs] = {}

    def _with_image_encoder(self, folder: ModelFolder, weights: object) -> Decoder | None:
        """The unfilled model with its image encoder, if there is a processor to feed one and weights to fill it."""
        if not self._crop_format or self.architecture.pools:
            return None
        try:
            architecture = read_architecture(folder.config, self.config.max_model_len, images=True)
        except ValueError as error:
            self._why_text_only = str(error)
            return None
        images, tokens = architecture.images, self._crop_format.most_tokens
        if images and images.lifts_window and images.two_way_layers != "none" and 0 < architecture.window < tokens:
            self._why_text_only = f"an image's {tokens} tokens would pass the window of {architecture.window}"
            self._why_text_only += "; lower max_soft_tokens in mm_processor_kwargs"
            return None
        decoder = Decoder(architecture, jnp.dtype(self.dtype))
        self._why_text_only = tower_fault(folder, decoder, weights, self.config.load_format == "dummy")
        return None if self._why_text_only else decoder

    def _image_limits(self) -> ImageLimits | None:
        if not (images := self.architecture.images) or not self._crop_format:
            return None
        return ImageLimits(
            token_id=self._crop_format.token_id,
            most_tokens=self._crop_format.most_tokens,
            width=self.architecture.width,
            is_bidirectional=images.two_way_layers != "none",
            has_grid_positions=bool(images.rope_axes),
        )

    def _with_room_for_a_crop(self, config: EngineConfig) -> EngineConfig:
        """Tokens that see each other must be in one step, even if every other sequence is decoding in it."""
        images = self._image_limits()
        if not images or not images.is_bidirectional:
            return config
        needed = images.most_tokens + config.max_num_seqs
        if step_tokens(config, self.device.platform == "cpu") >= needed:
            return config
        if config.max_num_batched_tokens:
            message = "max_num_batched_tokens is %d, not %d, to hold an image's %d tokens beside max_num_seqs others"
            logger.warning(message, needed, config.max_num_batched_tokens, images.most_tokens)
        return replace(config, max_num_batched_tokens=needed)

    def image_encoder(self) -> EncoderRunner | None:
        if not self.architecture.images or not self._crop_format:
            return None
        return EncoderRunner(self.store.unfilled, self.dtype, self.backend, self.device, self._crop_format)

    def _check_invariance(self) -> None:
        if self.config.batch_invariant:
            require_batch_invariance(self.backend, self.dtype)

    def entry_bytes(self, group: CacheGroupName) -> int:
        """What one page or slot of the group takes on each device."""
        page_size = self.config.block_size
        layout = PoolLayout(self.backend, self.mesh.size, 1, page_size, self.cache.dtype)
        mixers = [mixer for mixer in self.architecture.mixers if cache_group(mixer, self.window > 0) == group]
        history = page_size * TOKEN_BYTES if group == "full" else 0
        return history + weight_bytes([mixer.pool_shapes(layout) for mixer in mixers])

    def load(self) -> None:
        if self._given:
            self.store.start_from(self._given)
        else:
            self.store.load(self.source.checkpoint, needs_quantizing=bool(self.source.bits))
        self.decoder = self.store.placed()
        self.weight_bytes = bytes_per_device(self.decoder)

    def check_kernels(self, limits: Limits) -> None:
        shapes = kernel_shapes(
            self.decoder,
            jnp.dtype(self.dtype),
            self.cache.dtype,
            self.mesh.size,
            self.config.enable_expert_parallel,
            limits,
            self._processed_logprobs,
        )
        self.backend = self_checked(self.backend, shapes, self.device, self.config.kernel_backend != "auto")
        self._check_invariance()

    def programs(self, limits: Limits) -> Programs:
        """The programs are kept, so that the runner reuses what was compiled to check the pool's size."""
        sizes = CacheSizes(limits.pages, limits.max_model_len, limits.window_pages, limits.state_slots)
        if sizes not in self._programs:
            dtype = jnp.dtype(self.dtype)
            slots = self.slots.shapes if self.slots else None
            self._programs[sizes] = Programs(
                self.decoder, dtype, self.backend, self.mesh, limits, self._processed_logprobs, self.cache, slots
            )
        return self._programs[sizes]

    def step_bytes(self, limits: Limits) -> int:
        try:
            return compiled_step_bytes(self.programs(limits))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
        # The compiler refuses a pool that leaves the step no room, but the step's needs do not depend on the pool.
        smallest = replace(
            limits, pages=1, window_pages=min(limits.window_pages, 1), state_slots=min(limits.state_slots, 1)
        )
        return compiled_step_bytes(self.programs(smallest))

    def limits(self, token_ids: Collection[int], sizes: CacheSizes) -> Limits:
        config = self.config
        architecture = self.architecture
        length = min(sizes.max_model_len, architecture.max_length, config.max_model_len or sizes.max_model_len)
        whole_prompt = length if architecture.is_bidirectional else 0
        return Limits(
            vocab_size=architecture.vocabulary,
            token_bits=pack_bits([id for id in token_ids if id < architecture.vocabulary], architecture.vocabulary),
            max_model_len=length,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=step_tokens(config, self.device.platform == "cpu", whole_prompt),
            max_logprobs=config.max_logprobs,
            block_size=config.block_size,
            pages=sizes.pages,
            window=self.window,
            window_pages=sizes.window_pages if self.window else 0,
            state_slots=sizes.state_slots if architecture.is_recurrent else 0,
            adapter_slots=self.slots.count if self.slots else 0,
            pools=config.runner == "pooling",
            is_bidirectional=architecture.is_bidirectional,
            token_types=architecture.token_types,
            images=self._image_limits(),
        )

    def _describe_cache(self, limits: Limits) -> str:
        def size(group: CacheGroupName, entries: int) -> str:
            return f"({(entries + 1) * self.entry_bytes(group) * self.mesh.size / 1e9:.2f} GB)"

        parts = [f"a KV pool of {limits.pages * limits.block_size} tokens {size('full', limits.pages)}"]
        if limits.is_bidirectional:
            parts = ["no KV pool"]
        if limits.window:
            tokens = limits.window_pages * limits.block_size
            parts.append(f"{tokens} tokens for windows of {limits.window} {size('window', limits.window_pages)}")
        if limits.state_slots:
            parts.append(f"{limits.state_slots} recurrent states {size('recurrent', limits.state_slots)}")
        if self.config.cache_quantization != "auto":
            parts.append(f"keys and values in {self.cache.describe()}")
        if slots := self.slots:
            gigabytes = slots.bytes * self.mesh.size / 1e9
            parts.append(f"{slots.count} slots for adapters of rank {slots.rank} ({gigabytes:.2f} GB)")
        return ", ".join(parts)

    def start(self, limits: Limits, hosts: Hosts | None) -> Runner:
        make: Callable[..., Runner] = partial(Runner, adapters=AdapterStore(self.slots) if self.slots else None)
        if hosts and hosts.rank == 0 and self.mesh.is_multi_process:
            make = partial(LeadingRunner, hosts)
        runner = make(self.store, self.programs(limits), image_encoder=self.image_encoder())
        if self._why_text_only:
            logger.warning("%s will take only text: %s", self.config.model, self._why_text_only)
        logger.info(
            "Loaded %s in %s: %.2f GB of weights, %s, max_model_len %d. Kernels: %s",
            self.config.model,
            self.source.quantization or self.dtype,
            weight_bytes(self.decoder) / 1e9,
            self._describe_cache(limits),
            limits.max_model_len,
            self.backend.describe(),
        )
        return runner


def start_runners(
    sources: Sequence[tuple[EngineConfig, ModelFolder]],
    token_ids: Iterable[int],
    mesh: object = None,
    weights: object = None,
    hosts: Hosts | None = None,
    start_adapters: StartAdapters | None = None,
    crop_format: CropFormat | None = None,
) -> tuple[list[Runner], EngineConfig]:
    """A runner for the model, then one for its draft model if it has one. Their pools have the same pages.

    `token_ids` are those that the tokenizer has. Also returns the model's config with every automatic setting decided.
    A caller's `mesh` gives the devices, whatever its axes, and its `weights` replace the model's own. Without a
    `crop_format`, or without an image encoder in its weights, the model takes only text.
    """
    if mesh is not None and not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}")
    (config, folder), *draft_sources = sources
    if config.compilation_cache_dir:
        use_compilation_cache(config.compilation_cache_dir)
    devices = []  # With none, `make_mesh` takes JAX's first.
    if hosts:
        devices = shared_devices(hosts, config)
    elif mesh is not None:
        devices = list(mesh.devices.flat)
    if not devices and jax.process_count() > 1:  # In a trainer of several processes, JAX's first may be another's.
        devices = jax.local_devices()
    draft_devices = jax.local_devices() if hosts else devices  # A draft model runs on the first host alone.
    with jax.set_mesh(None):  # The engine has a mesh of its own, even on a trainer's devices.
        models = [
            _StartingModel(config, folder, devices, weights, start_adapters=start_adapters, crop_format=crop_format)
        ]
        longest = config.max_model_len or models[0].architecture.max_length
        for draft, draft_folder in draft_sources:  # A draft model's length may choose its RoPE.
            draft = replace(draft, max_model_len=draft.max_model_len or longest)
            draft = replace(draft, max_num_batched_tokens=models[0].config.max_num_batched_tokens)
            models.append(_StartingModel(draft, draft_folder, draft_devices, is_draft=True))
        return _start(models, token_ids, hosts)


def _start(
    models: Sequence[_StartingModel], token_ids: Iterable[int], hosts: Hosts | None
) -> tuple[list[Runner], EngineConfig]:
    target = models[0]
    config = target.config
    memory = Memory.of(target.mesh.local_devices)
    ids = [id for id in token_ids if id < target.architecture.vocabulary]
    longest = target.architecture.max_length

    def needs(step_bytes: int) -> MemoryNeeds:
        return MemoryNeeds(
            weights=sum(model.weight_bytes for model in models) + (target.slots.bytes if target.slots else 0),
            page=sum(model.entry_bytes("full") for model in models),
            step=step_bytes,
            window_page=target.entry_bytes("window"),
            state_slot=target.entry_bytes("recurrent"),
            window=target.window,
        )

    def fitting(step_bytes: int) -> CacheSizes:
        """The cache's sizes, if a step takes this many bytes."""
        fits = size_cache(config, longest, needs(step_bytes), memory)
        return CacheSizes._make(agreed_pool(hosts, target.backend, target.device, fits)) if hosts else fits

    sizes = fitting(step_bytes=0)  # What cannot fit is refused before any weight is read.
    for model in models:
        model.load()
    if memory.kind != "cpu":
        for model in models:
            model.check_kernels(model.limits(ids, sizes))
        # The pool's size is a part of every program. So it follows an estimate, which the real programs then check.
        estimate = sum(estimated_step_bytes(model.programs(model.limits(ids, sizes))) for model in models)
        encoder = target.image_encoder()
        encoder_bytes = encoder.working_bytes() if encoder else 0
        spare = max(spare_bytes(config, longest, needs(0), memory), 0)
        # An estimate that is too high must not refuse a model that would fit.
        reserved = int(min(estimate + encoder_bytes, spare))
        sizes = fitting(reserved)
        compiled = sum(model.step_bytes(model.limits(ids, sizes)) for model in models)
        sizes = fitting(max(reserved, compiled + encoder_bytes))
    length = sizes.max_model_len
    if length < (config.max_model_len or longest):
        advice = "Set max_model_len, kv_cache_tokens or kv_cache_memory_bytes for more."
        logger.warning("max_model_len is %d, not the model's %d, to fit the KV pool. %s", length, longest, advice)
    elif not config.max_model_len and any(rope.length_limit for rope in target.architecture.ropes):
        advice = "A larger one selects the long factors, which also changes the answers to short prompts."
        logger.info("max_model_len is %d, the context of the model's short RoPE factors. %s", length, advice)
    runners = [model.start(model.limits(ids, sizes), hosts) for model in models]
    return runners, replace(
        config,
        dtype=target.dtype,
        quantization=target.source.quantization,
        kernel_backend=target.backend.name,
        max_model_len=length,
        max_num_batched_tokens=runners[0].programs.limits.max_num_batched_tokens,
        kv_cache_tokens=sizes.pages * config.block_size,
        kv_cache_memory_bytes=None,
        hf_token=None,  # Users print and store `LLM.config`.
    )
