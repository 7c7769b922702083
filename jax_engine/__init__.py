"""An LLM inference engine compiled by JAX. Everything outside `__all__` is private."""

from jax_engine.core.sampling import SamplingParams
from jax_engine.core.structure import StructuredOutputsParams
from jax_engine.llm import LLM, TokensPrompt
from jax_engine.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput

__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TokensPrompt",
]
