"""From settings and a model's folder to a runner: the back end, the mesh, the pool's size, then the weights."""

import logging
import os
import tempfile
from collections.abc import Iterable
from dataclasses import replace

import jax
import jax.numpy as jnp

from jax_engine.core.config import EngineConfig, Limits
from jax_engine.core.plan import pack_bits
from jax_engine.kernels.choose import choose_backend
from jax_engine.kernels.self_check import checked
from jax_engine.model.decoder import Decoder
from jax_engine.model.families import read_architecture
from jax_engine.model.folder import ModelFolder
from jax_engine.model.loading import load, weight_bytes
from jax_engine.model.placing import bytes_per_device, placer
from jax_engine.model.quantize import Quantizer
from jax_engine.model.sharding import make_mesh
from jax_engine.model.source import open_weights
from jax_engine.runner.kernel_shapes import kernel_shapes
from jax_engine.runner.memory import Memory, Needs, size_pool
from jax_engine.runner.programs import Programs, pool_shapes
from jax_engine.runner.runner import Runner

logger = logging.getLogger(__name__)


def _use_compilation_cache(folder: str) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        logger.warning("Compiled steps will not be kept, since compilation_cache_dir cannot be written: %s", error)
        return
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


class _Model:
    """A model on its way to the devices. Until `load`, nothing is read but headers."""

    def __init__(self, config: EngineConfig, folder: ModelFolder) -> None:
        described = folder.read_json("config.json")
        self.config, self.architecture = config, read_architecture(described)
        stored = described.get("dtype") or described.get("torch_dtype")
        self.dtype = (
            config.dtype if config.dtype != "auto" else "float32" if stored in (None, "float32") else "bfloat16"
        )
        self.decoder = Decoder(self.architecture, jnp.dtype(self.dtype))
        self.mesh = make_mesh(self.architecture, config.tensor_parallel_size, config.enable_expert_parallel)
        self.backend = choose_backend(config.kernel_backend, self.mesh.devices.flat[0].platform)
        self.source = open_weights(folder, self.decoder, config.quantization, config.load_format == "dummy")
        self.weight_bytes = self.source.expected_bytes // self.mesh.size  # on each device
        self._processed = config.logprobs_mode == "processed_logprobs"

    @property
    def page_bytes(self) -> int:
        shape = self.architecture, jnp.dtype(self.dtype), self.backend, self.mesh.size
        return weight_bytes(pool_shapes(*shape, 1, self.config.block_size))

    def load(self) -> None:
        place = placer(self.backend, self.mesh, self.config.enable_expert_parallel)
        quantizer = Quantizer(self.source.bits, self.backend, self.mesh) if self.source.bits else None
        self.decoder = load(self.decoder, self.source.checkpoint, place, quantizer)
        self.weight_bytes = bytes_per_device(self.decoder)

    def check_kernels(self, limits: Limits) -> None:
        shapes = kernel_shapes(self.decoder, jnp.dtype(self.dtype), self.mesh.size, limits, self._processed)
        self.backend = checked(self.backend, shapes, self.mesh.devices.flat[0], self.config.kernel_backend != "auto")

    def programs(self, limits: Limits) -> Programs:
        return Programs(self.decoder, jnp.dtype(self.dtype), self.backend, self.mesh, limits, self._processed)


def start_runner(
    config: EngineConfig, folder: ModelFolder, token_ids: Iterable[int]
) -> tuple[Runner, Limits, EngineConfig]:
    """`token_ids` are those that the tokenizer has. Also returns the config with every automatic setting decided."""
    if config.compilation_cache_dir:
        _use_compilation_cache(config.compilation_cache_dir)
    model = _Model(config, folder)
    spec, memory = model.architecture, Memory.of(list(model.mesh.devices.flat))
    on_cpu = memory.kind == "cpu"
    token_bits = pack_bits([id for id in token_ids if id < spec.vocabulary], spec.vocabulary)

    def fitting(step_bytes: int) -> Limits:
        pages, length = size_pool(
            config, spec.max_length, Needs(model.weight_bytes, model.page_bytes, step_bytes), memory
        )
        return Limits(
            vocab_size=spec.vocabulary,
            token_bits=token_bits,
            max_model_len=length,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=config.max_num_batched_tokens or (512 if on_cpu else 4096),
            max_logprobs=config.max_logprobs,
            block_size=config.block_size,
            pages=pages,
        )

    limits = fitting(step_bytes=0)  # What cannot fit is refused before any weight is read.
    model.load()
    if not on_cpu:
        model.check_kernels(limits)
        # The step's needs do not depend on the pool's size, and the compiler refuses a pool that leaves them no room.
        limits = fitting(model.programs(replace(limits, pages=1)).step_bytes())
    if limits.max_model_len < (config.max_model_len or spec.max_length):
        logger.warning(
            "max_model_len is %d, not the model's %d, to fit the KV pool; set it or kv_cache_tokens for more.",
            *(limits.max_model_len, spec.max_length),
        )
    runner, pool_tokens = Runner(model.decoder, model.programs(limits)), limits.pages * config.block_size
    logger.info(
        "Loaded %s in %s: %.2f GB of weights, a KV pool of %d tokens (%.2f GB), max_model_len %d. Kernels: %s",
        *(config.model, model.source.quantization or model.dtype, weight_bytes(model.decoder) / 1e9),
        *(pool_tokens, weight_bytes(runner.pools) / 1e9, limits.max_model_len, model.backend.describe()),
    )
    decided = replace(
        config,
        dtype=model.dtype,
        quantization=model.source.quantization,
        kernel_backend=model.backend.name,
        async_scheduling=not on_cpu if config.async_scheduling is None else config.async_scheduling,
        max_model_len=limits.max_model_len,
        max_num_batched_tokens=limits.max_num_batched_tokens,
        kv_cache_tokens=pool_tokens,
    )
    return runner, limits, decided
