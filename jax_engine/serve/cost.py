"""What one call may cost. Limits on single fields multiply, so the whole is estimated before any of the work."""

from dataclasses import dataclass

from jax_engine.core.checks import INT64_MAX, InvalidRequestError
from jax_engine.core.request.sampling import Sampling
from jax_engine.core.updates import ChoiceCollector, LogprobArrays

MAX_SEQUENCES = 4096  # of one call: its prompts times their n
MAX_CALL_BYTES = 192 * 2**20  # of its prompts and answers in memory
MAX_REPEATED_BYTES = 512 * 2**20  # of its reply, where choices repeat their prompt. Only the host's time pays for them.

_PROMPT_TOKEN_BYTES = 48
_ANSWER_TOKEN_BYTES = 16  # with its text
_SEQUENCE_BYTES = 4096
_WRITTEN_TOKEN_BYTES = 8
_WRITTEN_LOGPROB_BYTES = 64
# The length that is assumed for an answer with no max_tokens. `check_collected` ends one that grows too large.
_OPEN_ENDED_TOKENS = 4096


def prompt_bytes(sampling: Sampling, tokens: int) -> int:
    """What a request holds before it has any answer."""
    return tokens * (_PROMPT_TOKEN_BYTES + _score_bytes(sampling.prompt_logprobs)) + sampling.n * _SEQUENCE_BYTES


def _score_bytes(alternatives: int | None) -> int:
    return 0 if alternatives is None else LogprobArrays.bytes_per_position(alternatives)


def _too_much_output(estimate: str) -> InvalidRequestError:
    return InvalidRequestError(
        "max_tokens",
        f"max_tokens times n and the prompts, with any logprobs, takes {estimate} of memory, and a call may hold "
        f"{MAX_CALL_BYTES >> 20} MiB; lower one of them, or split the call",
    )


@dataclass
class Cost:
    context: int
    sequences: int = 0
    prompts: int = 0  # The rest are bytes.
    answers: int = 0
    repeats: int = 0

    def add(self, sampling: Sampling, tokens: int, echoes: bool, echoed_characters: int, streamed: bool) -> None:
        """Adds a prompt of at most so many tokens."""
        self.sequences += sampling.n
        self.prompts += prompt_bytes(sampling, tokens)
        if not streamed:
            longest = _OPEN_ENDED_TOKENS if sampling.max_tokens == INT64_MAX else sampling.max_tokens
            each = _ANSWER_TOKEN_BYTES + _score_bytes(sampling.logprobs)
            self.answers += sampling.n * min(longest, self.context) * each
        logprobs = 0 if sampling.prompt_logprobs is None else sampling.prompt_logprobs + 2
        written = tokens * (echoes * _WRITTEN_TOKEN_BYTES + logprobs * _WRITTEN_LOGPROB_BYTES) + echoed_characters
        self.repeats += (sampling.n - 1) * written

    def check(self, prompt_field: str) -> None:
        if self.sequences > MAX_SEQUENCES:
            message = f"the items of {prompt_field} times n may be at most {MAX_SEQUENCES}"
            raise InvalidRequestError(prompt_field, message)
        if self.prompts > MAX_CALL_BYTES:
            raise InvalidRequestError(
                prompt_field,
                f"{prompt_field}, with any logprobs of it, could take {self.prompts >> 20} MiB of memory, and a call "
                f"may hold {MAX_CALL_BYTES >> 20} MiB; send fewer prompts in each call, or ask for fewer logprobs",
            )
        if (held := self.prompts + self.answers) > MAX_CALL_BYTES:
            raise _too_much_output(f"up to {held >> 20} MiB")
        if self.repeats > MAX_REPEATED_BYTES:
            raise InvalidRequestError(
                "n",
                f"n choices that each repeat the prompt or its logprobs would add {self.repeats >> 20} MiB to the "
                f"reply, and may add {MAX_REPEATED_BYTES >> 20} MiB; lower n, or ask for the prompt in another call",
            )


def check_collected(collector: ChoiceCollector) -> None:
    """Refuses a call whose answers have outgrown the limit, although its estimate did not."""
    if collector.bytes > MAX_CALL_BYTES:
        raise _too_much_output(f"over {MAX_CALL_BYTES >> 20} MiB")
