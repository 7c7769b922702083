"""/v1/models. OpenAI's and Anthropic's clients both read it, so each card has the fields of both."""

from datetime import UTC, datetime

from jax_engine.serve.protocols.bodies import Json
from jax_engine.serve.service import Service


def model_card(name: str, service: Service, created: int) -> Json:
    instance = service.instance
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "jax-engine",
        "parent": None,
        "root": instance.config.model,
        "max_model_len": instance.limits.max_model_len,
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        "max_input_tokens": instance.limits.max_model_len,
    }


def model_list(service: Service, created: int) -> Json:
    names = service.model_names
    cards = [model_card(name, service, created) for name in names]
    return {"object": "list", "data": cards, "has_more": False, "first_id": names[0], "last_id": names[-1]}
