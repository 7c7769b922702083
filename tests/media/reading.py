"""A model's prompt encoder and image reader, with no weights behind them."""

import base64
import io
from types import SimpleNamespace

import numpy as np
from PIL import Image

from jax_engine.api.images import read_image_support
from jax_engine.core.config import EngineConfig
from jax_engine.text.prompt import PromptEncoder
from jax_engine.text.tokenizer import Tokenizer
from jax_engine.weights.folder import ModelFolder


def load(folder, context=100_000, scope="key", **settings):
    config = EngineConfig(model=folder, **settings)
    tokenizer = Tokenizer("small", folder)
    support = read_image_support(config, ModelFolder(folder), tokenizer)
    reader = support.reader(config, SimpleNamespace(images=support.crop_format), scope)
    encoder = PromptEncoder(tokenizer, context, images=reader)
    return SimpleNamespace(tokenizer=tokenizer, reader=reader, encoder=encoder, crop_format=support.crop_format)


def blank(width, height):
    """An array that takes no memory."""
    return np.broadcast_to(np.uint8(0), (height, width, 3))


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"
