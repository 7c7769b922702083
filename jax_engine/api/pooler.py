"""Decides whether a model pools, and turns its pooled states into embeddings or scores."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.config import EngineConfig
from jax_engine.model.config_fields import ConfigFields
from jax_engine.text.transformers_tokenizer import TransformersTokenizer
from jax_engine.weights.folder import MODULES, POOLER_FILES, ModelFolder

if TYPE_CHECKING:
    from jax_engine.weights.sources.sentence_transformers import Pipeline

logger = logging.getLogger(__name__)

_POOLING_TYPES = {"CLS": "first", "LAST": "last", "MEAN": "mean", "MAX": "max"}
_SMALLEST_NORM = 1e-12  # A shorter vector is divided by this, as in PyTorch.


def unit_vector(vector: np.ndarray) -> np.ndarray:
    wide = vector.astype(np.float64)
    return np.asarray(wide / max(np.sqrt(np.square(wide).sum()), _SMALLEST_NORM))


@dataclass(frozen=True)
class Pooler:
    """What a model that pools does on the host, after its last layer."""

    task: Literal["embed", "score"]  # The second is a cross-encoder's, which gives no embeddings.
    pipeline: "Pipeline"
    width: int  # of a whole embedding
    max_length: int | None  # It is set if the model was trained on shorter texts than its positions allow.
    allowed_dimensions: range | tuple[int, ...]  # what an embedding was trained to be cut to
    default_dimensions: int | None
    use_activation: bool  # whether an embedding is normalised, or a score passes its activation, unless a call says
    files: Mapping[str, bytes]  # what a saved checkpoint must keep, by name

    def check_dimensions(self, dimensions: object) -> int | None:
        if dimensions is None:
            return self.default_dimensions
        if self.task == "score":
            raise InvalidRequestError("dimensions", "dimensions is for embeddings, and this model gives scores")
        count = checks.integer("dimensions", dimensions, 1, self.width)
        if count == self.width or count in self.allowed_dimensions:
            return count
        if self.allowed_dimensions:
            message = f"dimensions must be one of this model's {list(self.allowed_dimensions)}, not {count}"
        else:
            message = (
                f"dimensions must be {self.width}, not {count}: this model is not marked as trained for shorter "
                'embeddings. If it was, start it with hf_overrides {"is_matryoshka": true}'
            )
        raise InvalidRequestError("dimensions", message)

    def embedding(self, pooled: np.ndarray, dimensions: int | None, normalizes: bool) -> np.ndarray:
        vector = pooled.astype(np.float64)
        for projection in self.pipeline.projections:
            vector = projection(vector)
        vector = unit_vector(vector[:dimensions]) if normalizes else vector[:dimensions]
        return vector[: dimensions or self.pipeline.kept_dimensions].astype(np.float32)

    def score(self, pooled: np.ndarray, use_activation: bool) -> float:
        logit = pooled.astype(np.float64)
        return float((self.pipeline.score_activation(logit) if use_activation else logit).item())


def _read_overrides(pooler_config: object, scores: bool) -> ConfigFields:
    """The keys are vLLM's, which has had two names for some."""
    given = ConfigFields(pooler_config or {}, "pooler_config").values
    renamed = {"seq_pooling_type": "pooling_type", "normalize": "use_activation"}
    supported = ["use_activation"] if scores else ["pooling_type", "use_activation", "dimensions"]
    values = {}
    for key, value in given.items():
        name = renamed.get(key, key)
        if value is None:
            continue
        if name not in supported:
            raise ValueError(f"{key} in pooler_config is not supported for this model; use: {', '.join(supported)}")
        if name in values:
            raise ValueError(f"pooler_config gives {name} under two names")
        values[name] = value.upper() if isinstance(value, str) else value
    return ConfigFields(values, "pooler_config")


def _allowed_dimensions(config: ConfigFields, width: int) -> range | tuple[int, ...]:
    key = "matryoshka_dimensions"
    if listed := config.values.get(key):
        return tuple(config.with_values(**{key: size}).size(key) for size in checks.items(key, listed, width))
    return range(1, width + 1) if config.flag("is_matryoshka", False) else ()


def _pools(config: EngineConfig, is_encoder: bool, has_modules: bool) -> bool:
    if config.runner == "generate" and is_encoder:
        raise ValueError(f"{config.model} is an encoder, which cannot generate; leave runner unset")
    pools = config.runner == "pooling" or (
        config.runner == "auto" and (is_encoder or has_modules or config.convert == "embed")
    )
    if not pools and config.pooler_config:
        raise ValueError(f"pooler_config is set, but {config.model} would generate text; set runner to pooling")
    return pools


def read_pooler(config: EngineConfig, folder: ModelFolder, tokenizer: TransformersTokenizer) -> Pooler | None:
    """Returns None for a model that generates. If the model's files ask for it, the tokenizer is made to lower-case."""
    from jax_engine.model.families import read_architecture  # These import JAX.
    from jax_engine.weights.sources import sentence_transformers

    architecture = read_architecture(folder.config, config.max_model_len)
    has_modules = (folder.path / MODULES).exists()
    scores = architecture.scores_pairs
    if not _pools(config, architecture.is_bidirectional, has_modules):
        return None
    if scores and config.convert == "embed":
        raise ValueError(f"convert embed is not supported for {config.model}, a cross-encoder, which gives scores")
    overrides = _read_overrides(config.pooler_config, scores)
    if scores:
        pipeline = sentence_transformers.read_cross_encoder(folder)
    elif has_modules:
        pipeline = sentence_transformers.read_embedder(folder, architecture.width)
    else:
        pipeline = sentence_transformers.Pipeline("first" if architecture.is_bidirectional else "last", normalizes=True)
    if "pooling_type" in overrides.values:
        pipeline = replace(pipeline, mode=overrides.choice("pooling_type", _POOLING_TYPES))
    elif not (scores or has_modules):
        message = "%s has no %s, so an embedding is its %s token's state; pooler_config can choose another pooling_type"
        logger.info(message, config.model, MODULES, pipeline.mode)
    use_activation = overrides.flag("use_activation", scores or pipeline.normalizes)
    files = folder.read_files(POOLER_FILES)
    if not scores and (overrides.values or not has_modules):
        files |= sentence_transformers.module_files(replace(pipeline, normalizes=use_activation), architecture.width)
    if pipeline.lower_cases:
        tokenizer.lower_case_texts()
    width = len(pipeline.projections[-1].bias) if pipeline.projections else architecture.width
    trained_length = pipeline.max_length or tokenizer.model_max_length
    pooler = Pooler(
        task="score" if scores else "embed",
        pipeline=pipeline,
        width=width,
        max_length=trained_length if trained_length < architecture.max_length else None,
        allowed_dimensions=_allowed_dimensions(ConfigFields(folder.config), width),
        default_dimensions=None,
        use_activation=use_activation,
        files=files,
    )
    return replace(pooler, default_dimensions=pooler.check_dimensions(overrides.values.get("dimensions")))
