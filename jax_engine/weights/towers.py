"""Decides whether a model's weights hold an image encoder that the engine can run."""

from collections.abc import Mapping
from functools import partial

from jax_engine.model.decoder import Decoder
from jax_engine.model.families import is_tower_weight
from jax_engine.weights.folder import ModelFolder
from jax_engine.weights.modules import in_image_encoder, modules_of
from jax_engine.weights.sources.choose import open_weights
from jax_engine.weights.sources.hugging_face import HuggingFaceCheckpoint
from jax_engine.weights.sources.update import flattened


def tower_fault(folder: ModelFolder, model: Decoder, given: object, dummy: bool) -> str | None:
    """Why the model's image encoder cannot be filled, or None if it can. It reads only headers.

    `given` is None, or a caller's weights, which stand in for the folder's.
    """
    is_in_tower = partial(is_tower_weight, model.architecture)
    if given is not None:
        has_tower = isinstance(given, Mapping) and any(is_in_tower(name) for name, _ in flattened(given))
        return None if has_tower else "the given weights hold no image encoder"
    if folder.gguf:
        return "a GGUF file holds no image encoder"
    checkpoint = open_weights(folder, model, None, dummy).checkpoint
    try:
        for path, module in modules_of(model).items():
            if in_image_encoder(path):
                checkpoint.claim(path, module)
        if isinstance(checkpoint, HuggingFaceCheckpoint):
            checkpoint.refuse_unused(is_in_tower)
    except ValueError as error:
        return str(error)
    return None
