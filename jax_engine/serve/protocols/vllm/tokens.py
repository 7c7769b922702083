"""/tokenize, /detokenize and /tokenizer_info. The first two may be slow, so they run off the event loop."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.serve.images import ImageFields
from jax_engine.serve.protocols.bodies import Body, Json, TokenIds
from jax_engine.serve.protocols.openai.chat_bodies import ConversationFields
from jax_engine.serve.service import Service
from jax_engine.text.chat import ChatEncoder
from jax_engine.text.conversation import Conversation
from jax_engine.text.prompt import PromptEncoder

# The limit of both routes, unless the context is longer. It is high so that a caller can measure an overlong text.
MAX_TOKENS = 2**18


class _Tokenize(Body):
    model: str | None = None
    return_token_strs: bool = False


class TokenizeText(_Tokenize):
    """Plain text."""

    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(ConversationFields, _Tokenize):
    """A conversation, as chat completions would render it."""


class DetokenizeBody(Body):
    """Token ids."""

    model: str | None = None
    tokens: TokenIds


class Counting(NamedTuple):
    """A call that only tokenises. `answer` runs once the images' headers have been read; none is decoded."""

    images: ImageFields
    answer: Callable[[], Json]


def _encoder(service: Service) -> PromptEncoder:
    instance = service.instance
    return PromptEncoder(instance.tokenizer, instance.limits.max_model_len, MAX_TOKENS, instance.images)


def conversation_tokens(conversation: Conversation, service: Service, add_special_tokens: bool) -> Sequence[int]:
    """The conversation's prompt, which may be longer than the context."""
    encoder = _encoder(service)
    chats = ChatEncoder(service.instance.tokenizer, encoder, service.config.chat_settings)
    return encoder.encode(chats.render(conversation), "messages", add_special_tokens)


def tokenize(body: TokenizeText | TokenizeChat, service: Service) -> Counting:
    service.check_model(body.model)
    images = ImageFields(body.image_parts() if isinstance(body, TokenizeChat) else ())
    return Counting(images, partial(_tokens, body, service))


def _tokens(body: TokenizeText | TokenizeChat, service: Service) -> Json:
    instance = service.instance
    if isinstance(body, TokenizeText):
        tokens = _encoder(service).encode(body.prompt, "prompt", body.add_special_tokens)
    else:
        conversation = body.conversation(instance.tokenizer.named_tokens)
        tokens = conversation_tokens(conversation, service, body.add_special_tokens)
    return {
        "tokens": tokens,
        "count": len(tokens),
        "max_model_len": instance.limits.max_model_len,
        "token_strs": list(map(instance.tokenizer.token_text, tokens)) if body.return_token_strs else None,
    }


def detokenize(body: DetokenizeBody, service: Service) -> Json:
    service.check_model(body.model)
    instance = service.instance
    encoder = _encoder(service)
    tokens = checks.token_ids("tokens", body.tokens, instance.limits.vocab_size, encoder.most_tokens)
    if instance.tokenizer.spelt_length(tokens) > encoder.limit.characters:
        raise InvalidRequestError(
            "tokens", f"tokens may spell at most {encoder.limit.characters} characters; send them in parts"
        )
    return {"prompt": instance.tokenizer.decode(tokens)}


def tokenizer_info(service: Service) -> Json:
    tokenizer = service.instance.tokenizer
    ids = {
        "bos_token": tokenizer.bos_token_id,
        "eos_token": tokenizer.eos_token_id,
        "pad_token": tokenizer.pad_token_id,
    }
    return {
        **{name: None if id is None else tokenizer.decode(id) for name, id in ids.items()},
        "chat_template": service.config.chat_template or tokenizer.chat_template,
        "tokenizer_class": "PreTrainedTokenizerFast",  # the class in transformers that reads the same file
    }
