"""Decides whether a model takes images, and builds its `ImageReader`."""

import logging
from typing import NamedTuple

from jax_engine.core.config import EngineConfig
from jax_engine.core.images import CropFormat
from jax_engine.core.limits import Limits
from jax_engine.core.request.validator import CacheScope
from jax_engine.media.fetching import MediaReader
from jax_engine.media.processors.choose import TextOnlyError, read_processor
from jax_engine.media.processors.processor import Processor
from jax_engine.media.reader import ImageReader
from jax_engine.text.tokenizer import Tokenizer
from jax_engine.weights.folder import ModelFolder

logger = logging.getLogger(__name__)


class ImageSupport(NamedTuple):
    """What the settings and the small files say about images, before the weights are loaded."""

    urls: MediaReader
    processor: Processor | None = None
    crop_format: CropFormat | None = None
    text_only_reason: str = ""

    def reader(self, config: EngineConfig, limits: Limits, cache_scope: CacheScope) -> ImageReader:
        """The loaded model takes images only if it also had an encoder."""
        if self.processor and limits.images:
            return ImageReader(self.processor, "", limits.images.token_id, config.most_images, self.urls, cache_scope)
        return ImageReader(
            text_only_reason=self.text_only_reason
            or "its checkpoint has no image encoder that can be loaded, as the log says"
        )


def _reason_in_settings(config: EngineConfig) -> str | None:
    if config.language_model_only:
        return "language_model_only is set"
    if not config.most_images:
        return "limit_mm_per_prompt allows none"
    return "it gives embeddings or scores" if config.runner == "pooling" else None


def read_image_support(config: EngineConfig, folder: ModelFolder, tokenizer: Tokenizer) -> ImageSupport:
    urls = MediaReader(config.allowed_media_domains, config.allowed_local_media_path)
    if reason := _reason_in_settings(config):
        return ImageSupport(urls, text_only_reason=reason)
    encode = tokenizer.encode_piece
    options = config.mm_processor_kwargs or {}
    try:
        processor = read_processor(folder.path, folder.config, tokenizer.named_tokens, encode, options)
    except TextOnlyError as error:
        if folder.config.get("vision_config"):
            logger.warning("%s takes no images, since %s", config.model, error)
        return ImageSupport(urls, text_only_reason=str(error))
    tokenizer.image_markers = processor.markers
    token_id = encode(processor.markers.token)[0]
    return ImageSupport(
        urls, processor, CropFormat(token_id, processor.most_tokens, processor.scales, processor.offsets)
    )
