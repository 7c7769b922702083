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
from jax_engine.serve.protocols.choices import ChoicesHandler
from jax_engine.serve.protocols.handler import BatchLine
from jax_engine.serve.protocols.logprobs import prompt_logprobs
from jax_engine.serve.protocols.openai.completion_logprobs import ChoiceLogprobs, Echo, echo_of
from jax_engine.serve.service import Service


class CompletionBody(OpenAIFields):
    """One prompt or several, each as text or as token ids."""

    unsupported: ClassVar[Unsupported] = {**OpenAIFields.unsupported, "suffix": ("",)}

    prompt: str | TokenIds | Items[str] | Items[TokenIds]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class CompletionHandler(ChoicesHandler[CompletionBody]):
    path = "/v1/completions"
    body_type = CompletionBody
    id_prefix = "cmpl-"
    response_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, service: Service, batch_line: BatchLine | None = None) -> None:
        super().__init__(body, service, batch_line)
        prompt: Any = body.prompt
        is_several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        self._prompts = prompt if is_several else [prompt]
        self._only_prompt = body.echo and body.max_tokens == 0  # The engine samples one token, which is dropped.
        self._echoes: dict[int, Echo] = {}  # by prompt, until each of its choices has had it
        self._times_echoed: Counter[int] = Counter()
        self._choice_logprobs: dict[tuple[int, int], ChoiceLogprobs] = {}  # by prompt and choice, until it ends
        self._repeats_prompt |= body.echo

    def raw_requests(self) -> list[RawRequest]:
        body = self.body
        max_logprobs = self.service.instance.limits.max_logprobs
        params = body.params(self.defaults, logprobs=body.logprobs)
        if self._only_prompt:
            params.max_tokens = 1
        if body.echo and body.logprobs is not None:
            requested = checks.integer("prompt_logprobs", body.prompt_logprobs or 0, 0, max_logprobs)
            params.prompt_logprobs = max(requested, body.logprobs)
        checks.items("prompt", self._prompts, MAX_SEQUENCES)
        field = "response_format" if body.response_format and body.response_format.type != "text" else ""
        for_prompt = partial(
            body.raw_request,
            add_special_tokens=body.add_special_tokens,
            structure_field=field,
            repeats_prompt=body.return_token_ids,
            echoed_characters=self._mean_echo_length() if body.echo and params.n != 1 else 0,
        )
        return [for_prompt(prompt, params) for prompt in self._prompts]

    def response(self, answers: Sequence[Sequence[Update]]) -> Json:
        return super().response([list(map(self._visible, choices)) for choices in answers])

    def chunk(self, index: int, update: Update) -> Json:
        return super().chunk(index, self._visible(update))

    def choice(self, index: int, answer: Update) -> Json:
        body = self.body
        request = self.requests[index]
        first = self.is_first(index, answer)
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
            positions = (
                position._replace(top=position.top[: body.prompt_logprobs]) for position in answer.prompt_logprobs
            )
            choice["prompt_logprobs"] = prompt_logprobs(positions, self.tokenizer.token_text)
        return choice

    def _visible(self, update: Update) -> Update:
        """Drops the sampled token if the caller asked only for the echo."""
        if self._only_prompt and update.token_ids:
            return update._replace(token_ids=(), text="", logprobs=(), finish_reason="length", stop_reason=None)
        return update

    def _mean_echo_length(self) -> int:
        """In characters, of which a token may have hundreds. The prompts have not been validated or truncated yet."""
        longest = self.service.preprocessor.encoder.limit.characters
        valid_ids = range(self.service.instance.limits.vocab_size)
        lengths = (
            min(len(prompt), longest)
            if isinstance(prompt, str)
            else self.tokenizer.spelt_length(filter(valid_ids.__contains__, prompt))
            for prompt in self._prompts
        )
        return sum(lengths) // len(self._prompts)

    def _echo(self, index: int) -> Echo:
        body = self.body
        prompt = self._prompts[index]
        tokens = self.requests[index].prompt
        if index not in self._echoes:
            keep = body.truncate_prompt_tokens
            may_be_cut = len(tokens) == (self.service.instance.limits.max_model_len - 1 if keep == -1 else keep)
            is_text = isinstance(prompt, str)
            self._echoes[index] = echo_of(
                self.tokenizer,
                tokens,
                prompt if is_text and not may_be_cut else None,
                has_added_tokens=is_text and body.add_special_tokens,
                has_logprobs=body.logprobs is not None,
            )
        self._times_echoed[index] += 1
        is_last = self._times_echoed[index] == self.requests[index].sampling.n
        return self._echoes.pop(index) if is_last else self._echoes[index]

    def _logprobs(self, index: int, update: Update, echo: Echo | None, count: int) -> Json:
        key = index, update.choice
        if key not in self._choice_logprobs:
            echoed = len(echo.text) if echo else 0
            self._choice_logprobs[key] = ChoiceLogprobs(
                self.tokenizer, self.requests[index], echoed, count, self._token_name
            )
        return (self._choice_logprobs.pop(key) if update.finish_reason else self._choice_logprobs[key]).push(
            update, echo
        )

    def _token_name(self, token: int, opens_text: bool) -> str:
        if self.body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self.tokenizer.token_text(token, opens_text)
