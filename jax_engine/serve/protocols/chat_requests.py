"""Turns a conversation into a raw request. Every chat protocol does it here."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.serve.preprocessor import RawRequest
from jax_engine.serve.protocols.handler import RouteHandler
from jax_engine.serve.protocols.issued_ids import IdIssuer, carried_salt
from jax_engine.text.conversation import Conversation
from jax_engine.text.image_parts import is_image
from jax_engine.text.messages import text_of


def final_text(conversation: Conversation, field: str, use: str) -> str:
    """The text of the last message, if that is the assistant's. `use` says what is done with it, for an error."""
    final = conversation.messages[-1]
    content = final["content"] if final["role"] == "assistant" else ""
    if isinstance(content, list) and any(is_image(part, field) for part in content):
        raise InvalidRequestError(
            field, f"{field} ends with an assistant's message with an image, which cannot be {use}"
        )
    return text_of(content, field)


def chat_request(
    handler: RouteHandler[Any],
    conversation: Conversation,
    params: SamplingParams,
    *,
    prompt_field: str,
    structure_field: str,
    cache_key: str | None,
    past_ids: Iterable[object] | None,
    **overrides: Any,
) -> tuple[RawRequest, IdIssuer]:
    """Returns the request, and the issuer of its reply's ids. It may be slow, so it must not run on the event loop.

    `prompt_field` and `structure_field` are the protocol's names for the messages and for `params.structured_outputs`.
    `cache_key` is the protocol's own name for a conversation or its user, such as `prompt_cache_key`. `past_ids` are
    the ids in the history, newest first, or None if the reply will have no id that could come back. `overrides` are
    further fields of `RawRequest`.
    """
    service = handler.service
    body = handler.body
    if conversation.must_call_tool and body.structured_outputs:
        message = "structured_outputs cannot be used with a tool_choice that forces a call"
        raise InvalidRequestError("structured_outputs", message)
    if conversation.continue_final_message:
        final_text(conversation, prompt_field, "continued")
    if batch_line := handler.batch_line:
        conversation = replace(conversation, variables={**batch_line.clock, **conversation.variables})
    try:
        chat = service.preprocessor.chats.prepare(conversation, params, body.truncate_prompt_tokens is not None)
    except InvalidRequestError as error:
        if prompt_field != "messages" and (error.field or "").startswith("messages"):
            raise error.renamed(prompt_field) from None
        raise
    sources = [structure_field] if params.structured_outputs and not conversation.must_call_tool else []
    if conversation.callable_tools:
        sources.append("tools")
    raw_request = body.raw_request(
        chat.prompt,
        chat.params,
        prompt_field=prompt_field,
        structure_field=" with ".join(sources),
        detokenizer=chat.detokenizer,
        **{"add_special_tokens": False, **overrides},  # The template writes its own.
    )
    issuer = IdIssuer(seed=batch_line.label) if batch_line else IdIssuer(carried_salt(past_ids or ()))
    if service.instance.validator.cache_scope == "salt" and not body.cache_salt:
        if cache_key:
            salt = hashlib.sha256(cache_key.encode(errors="surrogatepass")).hexdigest()  # It may be of any length.
            raw_request = replace(raw_request, cache_salt=salt)
        elif past_ids is not None:
            raw_request = replace(raw_request, cache_salt=issuer.salt)
    return raw_request, issuer
