"""/v1/completions."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar

from jax_engine.core import checks
from jax_engine.core.updates import Score, Update
from jax_engine.serve.asks import Ask
from jax_engine.serve.cost import MAX_SEQUENCES
from jax_engine.serve.openai.bodies import Items, Json, OpenAIFields, TokenIds, Unsupported
from jax_engine.serve.openai.logprobs import floored, prompt_logprobs
from jax_engine.serve.openai.translation import Translation
from jax_engine.serve.service import Service

MAX_SCORED_COPIES = 32  # Each choice repeats the prompt's logprobs, which cost the engine nothing more.


class CompletionBody(OpenAIFields):
    """One prompt or several, each as text or as token ids."""

    unsupported: ClassVar[Unsupported] = {**OpenAIFields.unsupported, "suffix": ("",)}

    prompt: str | TokenIds | Items[str] | Items[TokenIds]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class Completion(Translation[CompletionBody]):
    body_type = CompletionBody
    id_prefix = "cmpl-"
    response_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, service: Service) -> None:
        super().__init__(body, service)
        given: Any = body.prompt
        self._prompts = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
        self._only_prompt = body.echo and body.max_tokens == 0  # The engine samples one token, which is dropped.
        self._offsets: dict[tuple[int, int], int] = {}  # by prompt and choice
        self._repeats_prompt |= body.echo

    def asks(self) -> list[Ask]:
        body, most = self.body, self.service.instance.limits.max_logprobs
        params = body.params(self.defaults, logprobs=body.logprobs)
        if self._only_prompt:
            params.max_tokens = 1
        if body.echo and body.logprobs is not None:
            asked = checks.integer("prompt_logprobs", body.prompt_logprobs or 0, 0, most)
            params.prompt_logprobs = max(asked, body.logprobs)
        if params.prompt_logprobs is not None:
            checks.integer("n (with the prompt's logprobs)", params.n, 1, MAX_SCORED_COPIES)
        checks.items("prompt", self._prompts, MAX_SEQUENCES)
        field = "response_format" if body.response_format and body.response_format.type != "text" else ""
        ask = partial(body.ask, add_special_tokens=body.add_special_tokens, structure_field=field)
        return [ask(prompt, params) for prompt in self._prompts]

    def response(self, answers: Sequence[Sequence[Update]]) -> Json:
        return super().response([list(map(self._kept, choices)) for choices in answers])

    def chunk(self, index: int, update: Update) -> Json:
        return super().chunk(index, self._kept(update))

    def choice(self, index: int, answer: Update) -> Json:
        body, request, first = self.body, self.requests[index], self.is_first(index, answer)
        choice: Json = {
            "index": index * request.sampling.n + answer.choice,
            "text": self._prompt_text(index) + answer.text if first and body.echo else answer.text,
            "logprobs": None if body.logprobs is None else self._logprobs(index, answer, body.logprobs),
            "finish_reason": answer.finish_reason,
            "stop_reason": answer.stop_reason,
        }
        if body.return_token_ids:
            choice |= {"token_ids": answer.token_ids, "prompt_token_ids": request.prompt if first else None}
        if answer.prompt_scores is not None and body.prompt_logprobs is not None:
            scores = [score._replace(top=score.top[: body.prompt_logprobs]) for score in answer.prompt_scores]
            choice["prompt_logprobs"] = prompt_logprobs(scores, self.tokenizer.token_text)
        return choice

    def _kept(self, update: Update) -> Update:
        if self._only_prompt and update.token_ids:
            return update._replace(token_ids=(), text="", scores=(), finish_reason="length", stop_reason=None)
        return update

    def _prompt_text(self, index: int) -> str:
        given, whole = self._prompts[index], self.body.truncate_prompt_tokens is None
        return given if isinstance(given, str) and whole else self.tokenizer.decode(self.requests[index].prompt)

    def _logprobs(self, index: int, update: Update, count: int) -> Json:
        unscored, scores = [], update.scores
        if self.body.echo and update.prompt_scores is not None:
            unscored, scores = [self.requests[index].prompt[0]], [*update.prompt_scores, *scores]
        tokens = [self._token(token) for token in (*unscored, *(score.token for score in scores))]
        key = index, update.choice
        *offsets, self._offsets[key] = accumulate(map(len, tokens), initial=self._offsets.get(key, 0))
        nulls = [None] * len(unscored)
        return {
            "tokens": tokens,
            "text_offset": offsets,
            "token_logprobs": [*nulls, *(floored(score.logprob) for score in scores)],
            "top_logprobs": [*nulls, *(self._top(score, count) for score in scores)],
        }

    def _top(self, score: Score, count: int) -> dict[str, float]:
        """Best first, so of two tokens that decode alike the better one stays."""
        top: dict[str, float] = {}
        for token, logprob in (*score.top[:count], (score.token, score.logprob)):
            top.setdefault(self._token(token), floored(logprob))
        return top

    def _token(self, token: int) -> str:
        return f"token_id:{token}" if self.body.return_tokens_as_token_ids else self.tokenizer.token_text(token)
