"""An LLM inference engine compiled by JAX. Everything is private but `__all__` and `jax_engine.ray.Generate`."""

__version__ = "0.2.0"  # The build reads it from here. It comes first, so that the modules below can import it.

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.sampling import SamplingParams
from jax_engine.core.structure import StructuredOutputsParams
from jax_engine.llm import LLM
from jax_engine.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from jax_engine.prompts import TokensPrompt

__all__ = [
    "LLM",
    "CompletionOutput",
    "InvalidRequestError",
    "Logprob",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TokensPrompt",
    "__version__",
]
