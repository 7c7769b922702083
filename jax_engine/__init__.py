"""An LLM inference engine compiled by JAX. Everything is private but `__all__` and `jax_engine.ray.Generate`."""

__version__ = "0.2.0"  # The build reads it from here. It comes first, so that the modules below can import it.

from jax_engine.api.adapters import LoRARequest
from jax_engine.api.embedding import PoolingParams
from jax_engine.api.llm import LLM
from jax_engine.api.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from jax_engine.api.pooled_outputs import EmbeddingOutput, EmbeddingRequestOutput, ScoringOutput, ScoringRequestOutput
from jax_engine.api.prompts import TokensPrompt
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.core.request.structure import StructuredOutputsParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "InvalidRequestError",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TokensPrompt",
    "__version__",
]
