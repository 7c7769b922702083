"""The results of the Python API, under vLLM's names."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax_engine.api.prompts import PromptRequest
from jax_engine.core import checks
from jax_engine.core.events import content_of, reasoning_of, tool_calls_of
from jax_engine.core.request.sampling import Sampling
from jax_engine.core.updates import TokenLogprobs, Update


@dataclass(slots=True)
class Logprob:
    """One token's logprob at one position."""

    logprob: float
    rank: int  # 1 for the most likely token; among equals, the lowest id is first
    decoded_token: str | None


@dataclass
class CompletionOutput:
    """One choice of a request or, in a stream, what is new in it."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None  # stop, length, abort or error
    stop_reason: int | str | None  # the stop token id, the stop string, or an error's message
    # A chat's answer, split into its parts. The tool calls are in the shape of OpenAI's.
    reasoning: str = ""
    content: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    # Equality ignores the rest. The counts of drafts depend on the load, while the answer does not.
    num_draft_tokens: int = field(default=0, compare=False)
    num_accepted_tokens: int = field(default=0, compare=False)
    weight_version: int = field(default=0, compare=False)  # of the weights that sampled all its tokens

    @property
    def message(self) -> dict[str, Any]:
        """A chat's answer as a message to add to its conversation."""
        parts = {"reasoning": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.content, **{key: part for key, part in parts.items() if part}}

    def __repr__(self) -> str:
        shown = ("index", "text", "finish_reason", "stop_reason", "cumulative_logprob", "weight_version")
        values = [f"{name}={value!r}" for name in shown if (value := getattr(self, name)) is not None]
        if self.tool_calls:
            values.append(f"tool_calls={[call['function'] for call in self.tool_calls]!r}")
        return f"CompletionOutput({', '.join(values)}, token_ids={checks.shown(self.token_ids)})"


@dataclass
class RequestMetrics:
    """A request's times, in seconds since the epoch."""

    arrival_time: float
    first_token_time: float
    finished_time: float


@dataclass
class RequestOutput:
    """The result of one prompt, with an output for each of its `n` choices."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    metrics: RequestMetrics

    def __repr__(self) -> str:
        """Plain text with a line for each choice. Logprobs would bury the answer."""
        prompt = f"prompt_token_ids={checks.shown(self.prompt_token_ids)}"
        prompt = prompt if self.prompt is None else f"prompt={self.prompt!r}"
        outputs = "".join(f"\n    {output!r}," for output in self.outputs)
        return f"RequestOutput(request_id={self.request_id!r}, {prompt}, outputs=[{outputs}\n])"


def _logprobs(
    positions: Sequence[TokenLogprobs], sampling: Sampling, decode: Callable[[int], str]
) -> list[dict[int, Logprob]]:
    def at_one_position(position: TokenLogprobs) -> dict[int, Logprob]:
        ranked = [(position.token, position.logprob, position.rank)]
        ranked += [(token, logprob, rank) for rank, (token, logprob) in enumerate(position.top, 1)]
        return {
            token: Logprob(logprob, rank, decode(token) if sampling.detokenize else None)
            for token, logprob, rank in ranked
        }

    return [at_one_position(position) for position in positions]


class OutputBuilder:
    """Builds the outputs of one request from its updates."""

    def __init__(self, prompt_request: PromptRequest, decode: Callable[[int], str]) -> None:
        self._request, self._prompt_text = prompt_request
        self._decode = decode
        self._tool_calls: Counter[int] = Counter()  # by choice

    def completion_output(self, update: Update, weight_version: int) -> CompletionOutput:
        sampling = self._request.sampling
        has_logprobs = sampling.logprobs is not None
        return CompletionOutput(
            index=update.choice,
            text=update.text,
            token_ids=list(update.token_ids),
            cumulative_logprob=sum(position.logprob for position in update.logprobs) if has_logprobs else None,
            logprobs=_logprobs(update.logprobs, sampling, self._decode) if has_logprobs else None,
            finish_reason=update.finish_reason,
            stop_reason=update.stop_reason,
            reasoning=reasoning_of(update.events),
            content=content_of(update.events),
            tool_calls=[call.as_json(self._next_call_id(update.choice)) for call in tool_calls_of(update.events)],
            num_draft_tokens=update.drafted,
            num_accepted_tokens=update.accepted,
            weight_version=weight_version,
        )

    def request_output(self, choices: Sequence[Update], metrics: RequestMetrics, weight_version: int) -> RequestOutput:
        first = choices[0]
        prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        if first.prompt_logprobs is not None:
            prompt_logprobs = [None, *_logprobs(first.prompt_logprobs, self._request.sampling, self._decode)]
        return RequestOutput(
            request_id=str(first.request_id),
            prompt=self._prompt_text,
            prompt_token_ids=list(self._request.prompt),
            prompt_logprobs=prompt_logprobs,
            outputs=[self.completion_output(choice, weight_version) for choice in choices],
            finished=True,
            num_cached_tokens=first.cached_tokens,
            metrics=metrics,
        )

    def _next_call_id(self, choice: int) -> str:
        """Some templates write ids into the next prompt, so a random one would change the answer to a seeded run."""
        self._tool_calls[choice] += 1
        source = f"{self._tool_calls[choice]} {choice} {self._prompt_text}"
        return f"call_{hashlib.sha256(source.encode()).hexdigest()[:24]}"
