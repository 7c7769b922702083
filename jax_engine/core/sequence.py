"""One choice of one request: its tokens, how many of them are computed, and when it stops."""

from array import array
from dataclasses import dataclass, field

from jax_engine.core.prefix_cache import page_key
from jax_engine.core.request import Request
from jax_engine.core.updates import FinishReason, Score, Update


@dataclass(eq=False)
class Job:
    """A live request, and what its choices have in common."""

    id: int
    request: Request
    sequences: dict[int, "Sequence"] = field(default_factory=dict)  # by choice; those begun and not yet ended
    begun: int = 0  # Choices after the first begin once the prompt is computed, so that they can share its pages.
    cached_tokens: int | None = None
    prompt_scores: list[Score] = field(default_factory=list)
    prompt_keys: list[bytes] = field(default_factory=list)

    def end(self, choice: int, reason: FinishReason, stop_reason: str | None, text: str = "") -> Update:
        return Update(
            self.id, choice, self.cached_tokens or 0, text=text, finish_reason=reason, stop_reason=stop_reason
        )


class Sequence:
    def __init__(self, job: Job, choice: int) -> None:
        request, sampling = job.request, job.request.sampling
        self.job = job
        self.choice = choice
        self.sampling = sampling
        self.tenant = request.tenant
        self.order = (request.priority, job.id, choice)
        self.prompt_length = len(request.prompt)
        self.tokens: array[int] = (
            job.sequences[0].tokens[: self.prompt_length] if choice else array("i", request.prompt)
        )
        self.computed = 0  # tokens whose keys and values are in the pool
        self.pages = array("i")
        self.published = 0  # pages that have been offered to the prefix cache
        self._keys = list(job.prompt_keys) if choice else job.prompt_keys
        self._detokenizer = request.detokenizer and request.detokenizer(request.prompt, sampling)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def first_needing_logits(self) -> int:
        """Every logit from this position on is wanted, so the prefix cache can serve only the tokens before it."""
        scored = len(self.job.prompt_scores)
        if self.sampling.prompt_logprobs is not None and scored < self.prompt_length - 1:
            return scored
        return len(self.tokens) - 1

    def page_identity(self, index: int, page_size: int) -> tuple[bytes, bytes]:
        """A full page's key and tokens. Ask for them in order."""
        tokens = self.tokens[index * page_size : (index + 1) * page_size].tobytes()
        if index == len(self._keys):
            self._keys.append(page_key(self._keys[-1] if index else self.job.request.cache_root or b"", tokens))
        return self._keys[index], tokens

    def append(self, token: int, score: Score | None) -> Update:
        """Commits one token. The stream and the whole answer both come from here."""
        sampling = self.sampling
        self.tokens.append(token)
        reason: FinishReason | None = None
        stop_reason: int | str | None = None
        if token in sampling.eos_token_ids:
            reason = "stop"
        elif token in sampling.stop_token_ids:
            reason, stop_reason = "stop", token
        text = ""
        if self._detokenizer and (reason is None or sampling.include_stop_str_in_output):
            text, stop = self._detokenizer.push(token, self.generated > sampling.min_tokens)
            if stop is not None:
                reason, stop_reason = "stop", stop
        if reason is None and self.generated == sampling.max_tokens:
            reason = "length"
        if reason is not None:
            text += self.flush()
        scores_prompt = self.generated == 1 and sampling.prompt_logprobs is not None
        return Update(
            request_id=self.job.id,
            choice=self.choice,
            cached_tokens=self.job.cached_tokens or 0,
            token_ids=(token,),
            text=text,
            scores=(score,) if score else (),
            prompt_scores=self.job.prompt_scores if scores_prompt else None,
            finish_reason=reason,
            stop_reason=stop_reason,
        )

    def flush(self) -> str:
        return self._detokenizer.flush() if self._detokenizer else ""
