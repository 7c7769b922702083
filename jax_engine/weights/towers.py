"""Decides whether a model's weights hold an image encoder that the engine can run."""

from collections.abc import Mapping

from jax_engine.model.decoder import Decoder
from jax_engine.model.families import is_tower_weight
from jax_engine.weights.folder import ModelFolder
from jax_engine.weights.modules import in_image_encoder, modules_of
from jax_engine.weights.sources.choose import open_weights
from jax_engine.weights.sources.hugging_face import HuggingFaceCheckpoint
from jax_engine.weights.sources.update import flattened


def check_tower(folder: ModelFolder, model: Decoder, given: object, dummy: bool) -> None:
    """Raises a `ValueError` unless the model's encoder can be filled. It reads only headers.

    `given` is None, or a caller's weights, which stand in for the folder's.
    """
    architecture = model.architecture
    if given is not None:
        names = (name for name, _ in flattened(given)) if isinstance(given, Mapping) else ()
        if not any(is_tower_weight(architecture, name) for name in names):
            raise ValueError("weights holds no image encoder")
        return
    if folder.gguf:
        raise ValueError("a GGUF file holds no image encoder")
    checkpoint = open_weights(folder, model, None, dummy).checkpoint
    for path, module in modules_of(model).items():
        if in_image_encoder(path):
            checkpoint.claim(path, module)
    if isinstance(checkpoint, HuggingFaceCheckpoint):
        checkpoint.refuse_unused(lambda name: is_tower_weight(architecture, name))
