"""Real models, cut to a few layers, on abstract devices, and the programs that the engine would compile for them."""

import json
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jax_engine.core.limits import Limits
from jax_engine.core.plan import pack_bits
from jax_engine.kernels.choose import choose_backend
from jax_engine.kernels.tpu.backend import TpuBackend
from jax_engine.model.decoder import Decoder
from jax_engine.model.families import read_architecture
from jax_engine.model.mixers.interface import PoolLayout
from jax_engine.runner.adapters import SlotLayout
from jax_engine.runner.cache_format import CacheFormat
from jax_engine.runner.programs import Programs
from jax_engine.weights.loading import weight_bytes
from jax_engine.weights.placement.mesh import AXIS
from jax_engine.weights.placement.place import placed_shapes
from tests.devices import abstract

LAYERS, PAGE_SIZE = 2, 16
ADAPTER_RANK = 16
LLAMA = "Llama-3.1-8B"
QWEN = "Qwen3-30B-A3B"
HYBRID = "Qwen3.5-hybrid"  # transformers' default sizes, with one layer of each kind
SHARED_KV = "Gemma-4-E2B"  # with two global layers, of which the second reads the first's keys
LATENT = "DeepSeek-V3"  # with one plain MLP and one mixture
EMBEDDER = "MiniLM"
RERANKER = "XLM-R-large-reranker"


@dataclass(frozen=True)
class Target:
    device: str
    count: int
    model: str
    bits: int | None = None
    expert_parallel: bool = False
    batch_invariant: bool = False
    cache_dtype: str = "bfloat16"
    adapter_slots: int = 0

    def __str__(self):
        weights, split = f"int{self.bits}" if self.bits else "bf16", "-expert-parallel" if self.expert_parallel else ""
        invariant = "-batch-invariant" if self.batch_invariant else ""
        cache = "" if self.cache_dtype == "bfloat16" else f"-{self.cache_dtype}-cache"
        adapters = "-adapters" if self.adapter_slots else ""
        return f"{self.platform}-{self.device}x{self.count}-{self.model}-{weights}{split}{invariant}{cache}{adapters}"

    @property
    def platform(self):
        return "gpu" if self.device in abstract.GPUS else "tpu"

    @property
    def pool_bytes(self):
        """Of one layer on one device. Llama's on a B200 is too large for 32-bit offsets, as it is in use."""
        return 2**30 * (5 if self.device == "B200" else 2 if self.platform == "gpu" else 1)

    def build(self, devices, layers=LAYERS):
        """The placed model's shapes, and its programs under the default settings."""
        config = json.loads((Path(__file__).parent / "configs" / f"{self.model}.json").read_text())
        spec, dtype = read_architecture(config | {"num_hidden_layers": layers}), jnp.dtype(jnp.bfloat16)
        backend = choose_backend("gpu", devices[0], self.batch_invariant) if self.platform == "gpu" else TpuBackend()
        mesh = Mesh(np.array(devices), (AXIS,))
        cache = CacheFormat(jnp.dtype(self.cache_dtype))
        layout = PoolLayout(backend, self.count, 1, PAGE_SIZE, cache.dtype)
        # Each group is sized so that a layer's pools take `pool_bytes`.
        writers = [mixer for mixer in spec.mixers if mixer.writes_cache]
        sizes = {mixer.cache_group: self.pool_bytes // weight_bytes(mixer.pool_shapes(layout)) for mixer in writers}
        limits = Limits(
            vocab_size=spec.vocabulary,
            token_bits=pack_bits(range(spec.vocabulary), spec.vocabulary),
            max_model_len=spec.max_length,
            max_num_seqs=128,
            max_num_batched_tokens=4096,
            max_logprobs=20,
            block_size=PAGE_SIZE,
            pages=sizes.get("full", 1),
            window=spec.window,
            window_pages=sizes.get("window", 0),
            state_slots=sizes.get("recurrent", 0),
            adapter_slots=self.adapter_slots,
            pools=spec.pools,
            is_bidirectional=spec.is_bidirectional,
            token_types=spec.token_types,
        )
        unfilled = Decoder(spec, dtype)
        slots = None
        if self.adapter_slots:
            slots = SlotLayout(unfilled, backend, mesh, self.expert_parallel, ADAPTER_RANK, self.adapter_slots).shapes
        model = placed_shapes(unfilled, backend, mesh, self.bits, self.expert_parallel)
        return model, Programs(model, dtype, backend, mesh, limits, processed_logprobs=False, cache=cache, slots=slots)
