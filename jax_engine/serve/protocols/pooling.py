"""The base of the routes that give embeddings or scores. None of them streams."""

from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, TypeVar

from jax_engine.api.embedding import Origin, PoolingParams
from jax_engine.core.request.types import Request
from jax_engine.core.updates import Update
from jax_engine.serve.preprocessor import RawPoolingRequest
from jax_engine.serve.protocols.bodies import CallFields, Json, Unsupported
from jax_engine.serve.protocols.handler import RouteHandler


class PoolingFields(CallFields):
    """The options that embeddings and scores share."""

    unsupported: ClassVar[Unsupported] = {
        "lora_request": (),
        "stream": (False,),
        "messages": (),
        "instruction": ("",),
        "input_type": (),
        "task": (),
        "chat_template_kwargs": ({},),
        "padding": ("do_not_pad",),
        "activation": (),
        "softmax": (),
    }

    truncation_side: str | None = None
    use_activation: bool | None = None
    normalize: bool | None = None
    prompt_name: str | None = None
    dimensions: int | None = None
    add_special_tokens: bool = True

    def params(self) -> PoolingParams:
        return PoolingParams(**{name: getattr(self, name) for name in vars(PoolingParams())})

    def raw_pooling_request(
        self, field: str, prompts: Sequence[Sequence[object]], build: Callable[[Origin], Sequence[Request]]
    ) -> RawPoolingRequest:
        return RawPoolingRequest(
            prompts=prompts,
            build=build,
            prompt_field=field,
            model=self.model,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            priority=self.priority,
            cache_salt=self.cache_salt,
        )


B = TypeVar("B", bound=PoolingFields)


class PoolingHandler(RouteHandler[B]):
    """A subclass defines `raw_requests` and `response`."""

    pools = True

    def chunks(self, index: int, update: Update) -> Iterable[Json]:
        return ()

    def is_slow(self, index: int, update: Update) -> bool:
        return False

    def shared_fields(self) -> Json:
        tokens = sum(len(request.prompt) for request in self.requests)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"id": self.id, "created": self.created, "model": self.model, "usage": usage}
