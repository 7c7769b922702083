"""/v1/completions."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from jax_engine.core import checks
from jax_engine.core.updates import Update
from jax_engine.serve.cost import MAX_SEQUENCES
from jax_engine.serve.preprocessor import RawRequest
from jax_engine.serve.protocols.bodies import Items, Json, OpenAIFields, TokenIds, Unsupported
from jax_engine.serve.protocols.logprobs import prompt_logprobs
from jax_engine.serve.protocols.openai.completion_logprobs import ChoiceLogprobs, Echo, echo_of
from jax_engine.serve.protocols.translation import Translation
from jax_engine.serve.service import Service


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
        self._echoes: dict[int, Echo] = {}  # by prompt, until each of its choices has had it
        self._times_echoed: Counter[int] = Counter()
        self._scored: dict[tuple[int, int], ChoiceLogprobs] = {}  # by prompt and choice, until it ends
        self._repeats_prompt |= body.echo

    def asks(self) -> list[RawRequest]:
        body, most = self.body, self.service.instance.limits.max_logprobs
        params = body.params(self.defaults, logprobs=body.logprobs)
        if self._only_prompt:
            params.max_tokens = 1
        if body.echo and body.logprobs is not None:
            asked = checks.integer("prompt_logprobs", body.prompt_logprobs or 0, 0, most)
            params.prompt_logprobs = max(asked, body.logprobs)
        checks.items("prompt", self._prompts, MAX_SEQUENCES)
        field = "response_format" if body.response_format and body.response_format.type != "text" else ""
        ask = partial(
            body.ask,
            add_special_tokens=body.add_special_tokens,
            structure_field=field,
            repeats_prompt=body.return_token_ids,
            echoed_characters=self._mean_echo_length() if body.echo and params.n != 1 else 0,
        )
        return [ask(prompt, params) for prompt in self._prompts]

    def response(self, answers: Sequence[Sequence[Update]]) -> Json:
        return super().response([list(map(self._kept, choices)) for choices in answers])

    def chunk(self, index: int, update: Update) -> Json:
        return super().chunk(index, self._kept(update))

    def choice(self, index: int, answer: Update) -> Json:
        body, request, first = self.body, self.requests[index], self.is_first(index, answer)
        echo = self._echo(index) if first and body.echo else None
        choice: Json = {
            "index": index * request.sampling.n + answer.choice,
            "text": echo.text + answer.text if echo else answer.text,
            "logprobs": None if body.logprobs is None else self._logprobs(index, answer, echo, body.logprobs),
            "finish_reason": answer.finish_reason,
            "stop_reason": answer.stop_reason,
        }
        if body.return_token_ids:
            choice |= {"token_ids": answer.token_ids, "prompt_token_ids": request.prompt if first else None}
        if answer.prompt_logprobs is not None and body.prompt_logprobs is not None:
            scores = (score._replace(top=score.top[: body.prompt_logprobs]) for score in answer.prompt_logprobs)
            choice["prompt_logprobs"] = prompt_logprobs(scores, self.tokenizer.token_text)
        return choice

    def _kept(self, update: Update) -> Update:
        if self._only_prompt and update.token_ids:
            return update._replace(token_ids=(), text="", logprobs=(), finish_reason="length", stop_reason=None)
        return update

    def _mean_echo_length(self) -> int:
        """The prompts have not been checked or truncated yet. One token may spell hundreds of characters."""
        longest, ids = self.service.preparer.encoder.limit.characters, range(self.service.instance.limits.vocab_size)
        lengths = (
            min(len(prompt), longest)
            if isinstance(prompt, str)
            else self.tokenizer.spelt_length(filter(ids.__contains__, prompt))
            for prompt in self._prompts
        )
        return sum(lengths) // len(self._prompts)

    def _echo(self, index: int) -> Echo:
        body, given, tokens = self.body, self._prompts[index], self.requests[index].prompt
        if index not in self._echoes:
            keep = body.truncate_prompt_tokens
            may_be_cut = len(tokens) == (self.service.instance.limits.max_model_len - 1 if keep == -1 else keep)
            is_text = isinstance(given, str)
            self._echoes[index] = echo_of(
                self.tokenizer,
                tokens,
                given if is_text and not may_be_cut else None,
                has_added_tokens=is_text and body.add_special_tokens,
                is_scored=body.logprobs is not None,
            )
        self._times_echoed[index] += 1
        is_last = self._times_echoed[index] == self.requests[index].sampling.n
        return self._echoes.pop(index) if is_last else self._echoes[index]

    def _logprobs(self, index: int, update: Update, echo: Echo | None, count: int) -> Json:
        key = index, update.choice
        if key not in self._scored:
            echoed = len(echo.text) if echo else 0
            self._scored[key] = ChoiceLogprobs(self.tokenizer, self.requests[index], echoed, count, self._name)
        return (self._scored.pop(key) if update.finish_reason else self._scored[key]).push(update, echo)

    def _name(self, token: int, opens_text: bool) -> str:
        if self.body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self.tokenizer.token_text(token, opens_text)
