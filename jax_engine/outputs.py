"""The results of the Python API, under vLLM's names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from jax_engine.core.request import Request
from jax_engine.core.updates import Score, Update, join_by_choice


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the most likely token; among equals, the lowest id is first
    decoded_token: str | None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None  # stop, length, abort or error
    stop_reason: int | str | None  # the stop token id, the stop string, or an error's message
    num_draft_tokens: int = field(default=0, compare=False)  # They depend on the load, which the answer does not.
    num_accepted_tokens: int = field(default=0, compare=False)


@dataclass
class RequestMetrics:
    """Seconds since the epoch."""

    arrival_time: float
    first_token_time: float
    finished_time: float


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    metrics: RequestMetrics


def request_output(
    request: Request,
    prompt: str | None,
    updates: Sequence[Update],
    metrics: RequestMetrics,
    decode: Callable[[int], str],
) -> RequestOutput:
    def logprobs(score: Score) -> dict[int, Logprob]:
        ranked = [(score.token, score.logprob, score.rank)]
        ranked += [(token, logprob, rank) for rank, (token, logprob) in enumerate(score.top, 1)]
        return {
            token: Logprob(logprob, rank, decode(token) if request.sampling.detokenize else None)
            for token, logprob, rank in ranked
        }

    scored = request.sampling.logprobs is not None
    choices = join_by_choice(updates)
    outputs = [
        CompletionOutput(
            index=choice.choice,
            text=choice.text,
            token_ids=list(choice.token_ids),
            cumulative_logprob=sum(score.logprob for score in choice.scores) if scored else None,
            logprobs=[logprobs(score) for score in choice.scores] if scored else None,
            finish_reason=choice.finish_reason,
            stop_reason=choice.stop_reason,
            num_draft_tokens=choice.drafted,
            num_accepted_tokens=choice.accepted,
        )
        for choice in choices
    ]
    first = choices[0]
    return RequestOutput(
        request_id=str(first.request_id),
        prompt=prompt,
        prompt_token_ids=list(request.prompt),
        prompt_logprobs=None if first.prompt_scores is None else [None, *map(logprobs, first.prompt_scores)],
        outputs=outputs,
        finished=True,
        num_cached_tokens=first.cached_tokens,
        metrics=metrics,
    )
