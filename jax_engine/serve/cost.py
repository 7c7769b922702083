"""Limits on a call as a whole. Limits on single fields multiply, so the total is estimated before any work is done."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from jax_engine.core.checks import INT64_MAX, InvalidRequestError
from jax_engine.core.images import Image
from jax_engine.core.request.sampling import Sampling
from jax_engine.core.updates import ChoiceCollector, LogprobArrays
from jax_engine.media.reader import PendingImage

MAX_SEQUENCES = 4096  # a call's prompts times n
MAX_CALL_BYTES = 192 * 2**20  # the memory of a call's prompts and answers
MAX_IMAGES_BYTES = 512 * 2**20  # the memory of a call's images, once they are resized or encoded
# What choices may add to a reply by repeating their prompt. A reply is written in pieces, so this costs only time.
MAX_REPEATED_BYTES = 512 * 2**20
ANSWER_TOKEN_BYTES = 16  # with its text and its events

_PROMPT_TOKEN_BYTES = 48
_SEQUENCE_BYTES = 4096
_CROP_BYTES = 1024
_WRITTEN_TOKEN_BYTES = 8
_WRITTEN_LOGPROB_BYTES = 64
# The length that is assumed for an answer with no max_tokens. `check_collected` ends one that grows too large.
_OPEN_ENDED_TOKENS = 4096


def prompt_bytes(sampling: Sampling, tokens: int) -> int:
    """The memory that a request holds before it has generated anything."""
    return tokens * (_PROMPT_TOKEN_BYTES + _logprob_bytes(sampling.prompt_logprobs)) + sampling.n * _SEQUENCE_BYTES


def image_bytes(image: Image) -> int:
    return image.nbytes + len(image.crops) * _CROP_BYTES


def pending_bytes(images: Iterable[PendingImage], width: int = 0) -> int:
    """The memory of a call's images once they are decoded. `width` is that of their features, if those are kept."""
    return sum(image.held_bytes + 4 * width * sum(image.crop_tokens) for image in images)


def check_image_cost(field: str, size: int) -> None:
    if size > MAX_IMAGES_BYTES:
        raise InvalidRequestError(
            field,
            f"{field} has images that would take {size >> 20} MiB of memory, and a call's may hold "
            f"{MAX_IMAGES_BYTES >> 20} MiB; send fewer or smaller ones",
        )


def _logprob_bytes(alternatives: int | None) -> int:
    return 0 if alternatives is None else LogprobArrays.bytes_per_position(alternatives)


def _too_much_output(estimate: str) -> InvalidRequestError:
    return InvalidRequestError(
        "max_tokens",
        f"max_tokens times n and the prompts, with any logprobs, takes {estimate} of memory, and a call may hold "
        f"{MAX_CALL_BYTES >> 20} MiB; lower one of them, or split the call",
    )


@dataclass
class CostEstimate:
    """The sequences, memory and reply size that a call's prompts add up to."""

    max_model_len: int
    sequences: int = 0
    prompt_bytes: int = 0
    answer_bytes: int = 0
    repeated_bytes: int = 0

    def add(
        self, sampling: Sampling, tokens: int, repeats_prompt: bool, echoed_characters: int, streamed: bool
    ) -> None:
        """Adds a prompt of at most `tokens` tokens. The last three arguments are as in `RawRequest`."""
        self.sequences += sampling.n
        self.prompt_bytes += prompt_bytes(sampling, tokens)
        if not streamed:
            longest = _OPEN_ENDED_TOKENS if sampling.max_tokens == INT64_MAX else sampling.max_tokens
            bytes_per_token = ANSWER_TOKEN_BYTES + _logprob_bytes(sampling.logprobs)
            self.answer_bytes += sampling.n * min(longest, self.max_model_len) * bytes_per_token
        logprobs_per_token = 0 if sampling.prompt_logprobs is None else sampling.prompt_logprobs + 2
        written_per_token = repeats_prompt * _WRITTEN_TOKEN_BYTES + logprobs_per_token * _WRITTEN_LOGPROB_BYTES
        self.repeated_bytes += (sampling.n - 1) * (tokens * written_per_token + echoed_characters)

    def check(self, prompt_field: str) -> None:
        if self.sequences > MAX_SEQUENCES:
            message = f"the items of {prompt_field} times n may be at most {MAX_SEQUENCES}"
            raise InvalidRequestError(prompt_field, message)
        if self.prompt_bytes > MAX_CALL_BYTES:
            raise InvalidRequestError(
                prompt_field,
                f"{prompt_field}, with any logprobs of it, could take {self.prompt_bytes >> 20} MiB of memory, and a "
                f"call may hold {MAX_CALL_BYTES >> 20} MiB; send fewer prompts in each call, or ask for fewer logprobs",
            )
        if (held := self.prompt_bytes + self.answer_bytes) > MAX_CALL_BYTES:
            raise _too_much_output(f"up to {held >> 20} MiB")
        if self.repeated_bytes > MAX_REPEATED_BYTES:
            raise InvalidRequestError(
                "n",
                f"n choices that each repeat the prompt or its logprobs would add {self.repeated_bytes >> 20} MiB to "
                f"the reply, and may add {MAX_REPEATED_BYTES >> 20} MiB; lower n, or ask for the prompt in another "
                "call",
            )


def check_pooling_cost(field: str, lengths: Iterable[int], width: int) -> None:
    """Refuses a call for embeddings or scores that costs too much. `lengths` bound its prompts' tokens."""
    sizes = [
        tokens * _PROMPT_TOKEN_BYTES + _SEQUENCE_BYTES + 4 * width for tokens in islice(lengths, MAX_SEQUENCES + 1)
    ]
    if len(sizes) > MAX_SEQUENCES:
        raise InvalidRequestError(field, f"{field} takes the call past {MAX_SEQUENCES} texts or pairs; split it")
    if sum(sizes) > MAX_CALL_BYTES:
        raise InvalidRequestError(
            field,
            f"{field} could take {sum(sizes) >> 20} MiB of memory, and a call may hold {MAX_CALL_BYTES >> 20} MiB; "
            "send fewer texts in each call",
        )


def check_collected(collector: ChoiceCollector) -> None:
    """Refuses a call whose answers have outgrown the limit, although its estimate did not."""
    if collector.bytes > MAX_CALL_BYTES:
        raise _too_much_output(f"over {MAX_CALL_BYTES >> 20} MiB")
