"""/inference/v1/generate: token ids in, token ids out."""

from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from jax_engine.core.checks import InvalidRequestError, shown
from jax_engine.core.pacing import pause
from jax_engine.core.updates import TokenLogprobs, Update
from jax_engine.serve.images import ImagePart
from jax_engine.serve.preprocessor import RawRequest
from jax_engine.serve.protocols.bodies import ChoicesFields, Items, Json, SamplingFields, TokenIds, Unsupported
from jax_engine.serve.protocols.choices import ChoicesHandler
from jax_engine.serve.protocols.handler import BatchLine
from jax_engine.serve.protocols.logprobs import prompt_logprobs, ranked
from jax_engine.serve.service import Service
from jax_engine.text.image_parts import is_image


class GenerateParams(SamplingFields):
    """vLLM's SamplingParams. Without max_tokens, the answer may fill the context."""

    unsupported: ClassVar[Unsupported] = {
        **SamplingFields.unsupported,
        "extra_args": ({},),
        "prompt_logprob_token_ids": ([],),
        "prompt_logprob_start": (0,),
        "trace_decode_token_ids": ([],),
    }

    logprobs: int | None = None
    detokenize: bool = True
    skip_reading_prefix_cache: bool = False


class GenerateBody(ChoicesFields):
    """A prompt that is already tokenised."""

    unsupported: ClassVar[Unsupported] = {
        **ChoicesFields.unsupported,
        "features": (),
        "output_mode": ("tokens",),
    }

    token_ids: TokenIds
    content_parts: Items[Json] = Field(default_factory=list)  # images, each with a placeholder among the ids
    sampling_params: GenerateParams


class TokenGenerationHandler(ChoicesHandler[GenerateBody]):
    path = "/inference/v1/generate"
    body_type = GenerateBody
    id_prefix = ""
    response_object = "generation"
    chunk_object = "generation.chunk"

    def __init__(self, body: GenerateBody, service: Service, batch_line: BatchLine | None = None) -> None:
        super().__init__(body, service, batch_line)
        self._common_fields["request_id"] = self._common_fields.pop("id")

    def image_parts(self) -> list[ImagePart]:
        """vLLM puts a part's `url` beside its type here, and a chat's part is taken too."""
        images = []
        for index, part in enumerate(self.body.content_parts):
            pause()
            if not is_image(part, field := f"content_parts[{index}]"):
                raise InvalidRequestError(
                    field, f"{field} must be of the type image_url, not {shown(part.get('type'))}"
                )
            images.append(ImagePart({"image_url": part.get("url"), **part}, field))
        return images

    def raw_requests(self) -> list[RawRequest]:
        fields = self.body.sampling_params
        detokenize = fields.detokenize and bool(fields.stop)  # Only stop strings need the text.
        params = fields.params({"max_tokens": None, **self.defaults}, logprobs=fields.logprobs, detokenize=detokenize)
        bypass = fields.skip_reading_prefix_cache
        return [self.body.raw_request(self.body.token_ids, params, prompt_field="token_ids", bypass_cache=bypass)]

    def response(self, answers: Sequence[Sequence[Update]]) -> Json:
        return super().response(answers) | self._prompt_fields(answers[0][0])

    def chunk(self, index: int, update: Update) -> Json:
        first = {} if self._generated else self._prompt_fields(update)
        return super().chunk(index, update) | first

    def choice(self, index: int, answer: Update) -> Json:
        has_logprobs = self.body.sampling_params.logprobs is not None
        return {
            "index": answer.choice,
            "token_ids": answer.token_ids,
            "logprobs": {"content": map(_position_json, answer.logprobs)} if has_logprobs else None,
            "finish_reason": answer.finish_reason,
            "stop_reason": answer.stop_reason,
        }

    def _prompt_fields(self, first: Update) -> Json:
        text = self.tokenizer.token_text if self.body.sampling_params.detokenize else lambda _: None
        return {
            "prompt_logprobs": prompt_logprobs(first.prompt_logprobs, text),
            "prompt_token_ids": self.requests[0].prompt if self.body.return_token_ids else None,
        }


def _position_json(position: TokenLogprobs) -> Json:
    """As in vLLM, the chosen token comes first in `top_logprobs`, and counts towards its length."""
    top = [{"token_id": token, "logprob": logprob, "rank": rank} for token, (logprob, rank) in ranked(position).items()]
    return {**top[0], "top_logprobs": top[: max(len(position.top), 1)]}
