"""/v1/models. OpenAI's and Anthropic's clients both read it, so each card has the fields of both."""

from datetime import UTC, datetime

from jax_engine.serve.protocols.bodies import Json
from jax_engine.serve.service import Service


def model_card(name: str, service: Service, created: int) -> Json:
    """As in vLLM, an adapter's parent is the model, and its root is where it was loaded from."""
    instance = service.instance
    is_adapter = service.preprocessor.adapter(name) is not None
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "jax-engine",
        "parent": service.model_names[0] if is_adapter else None,
        "root": instance.adapters.source(name) if is_adapter else instance.config.model,
        "max_model_len": instance.limits.max_model_len,
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        "max_input_tokens": instance.limits.max_model_len,
    }


def model_list(service: Service, created: int) -> Json:
    names = [*service.model_names, *service.instance.adapters.names()]
    cards = [model_card(name, service, created) for name in names]
    return {"object": "list", "data": cards, "has_more": False, "first_id": names[0], "last_id": names[-1]}
