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
from jax_engine.model.decoder import Decoder
from jax_engine.model.families import read_architecture
from jax_engine.model.folder import ModelFolder
from jax_engine.model.loading import load, weight_bytes
from jax_engine.model.placing import placer
from jax_engine.model.quantize import Quantizer
from jax_engine.model.sharding import kv_heads_per_device, make_mesh
from jax_engine.model.source import open_weights
from jax_engine.runner.memory import size_pool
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


def start_runner(
    config: EngineConfig, folder: ModelFolder, token_ids: Iterable[int]
) -> tuple[Runner, Limits, EngineConfig]:
    """`token_ids` are those that the tokenizer has. Also returns the config with every automatic setting decided."""
    if config.compilation_cache_dir:
        _use_compilation_cache(config.compilation_cache_dir)
    described = folder.read_json("config.json")
    architecture = read_architecture(described)
    stored_dtype = described.get("dtype") or described.get("torch_dtype")
    dtype = config.dtype if config.dtype != "auto" else "float32" if stored_dtype in (None, "float32") else "bfloat16"
    unfilled = Decoder(architecture, jnp.dtype(dtype))
    mesh = make_mesh(architecture, config.tensor_parallel_size, config.enable_expert_parallel)
    device = mesh.devices.flat[0]
    backend = choose_backend(config.kernel_backend, device.platform)

    def pool_of(pages: int) -> jax.ShapeDtypeStruct:
        return backend.pool_shape(
            pages,
            kv_heads_per_device(architecture, mesh.size),
            config.block_size,
            architecture.head_size,
            jnp.dtype(dtype),
        )

    source = open_weights(folder, unfilled, config.quantization, config.load_format == "dummy")
    page_bytes, model_bytes = weight_bytes(pool_of(1)) * len(architecture.layers), source.expected_bytes
    pages, length = size_pool(config, architecture.max_length, page_bytes, model_bytes // mesh.size, device)
    limits = Limits(
        vocab_size=architecture.vocabulary,
        token_bits=pack_bits([id for id in token_ids if id < architecture.vocabulary], architecture.vocabulary),
        max_model_len=length,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens or (512 if device.platform == "cpu" else 4096),
        max_logprobs=config.max_logprobs,
        block_size=config.block_size,
        pages=pages,
    )
    quantizer = Quantizer(source.bits, backend, mesh) if source.bits else None
    model = load(unfilled, source.checkpoint, placer(backend, mesh, config.enable_expert_parallel), quantizer)
    runner = Runner(model, pool_of(pages + 1), backend, mesh, limits, config.logprobs_mode == "processed_logprobs")
    logger.info(
        "Loaded %s in %s: %.2f GB of weights, a KV pool of %d tokens (%.2f GB), max_model_len %d. Kernels: %s",
        *(
            config.model,
            source.quantization or dtype,
            weight_bytes(model) / 1e9,
            pages * config.block_size,
            pages * page_bytes * mesh.size / 1e9,
            length,
        ),
        backend.describe(),
    )
    decided = replace(
        config,
        dtype=dtype,
        quantization=source.quantization,
        kernel_backend=backend.name,
        max_model_len=length,
        max_num_batched_tokens=limits.max_num_batched_tokens,
        kv_cache_tokens=pages * config.block_size,
    )
    return runner, limits, decided
