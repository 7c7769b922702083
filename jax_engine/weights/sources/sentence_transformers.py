"""Reads the files that sentence-transformers keeps beside a model, which say what comes before it and after it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from jax_engine.core import checks
from jax_engine.core.config import PoolingMode
from jax_engine.model.config_fields import ConfigFields
from jax_engine.weights.folder import MODULES, ModelFolder
from jax_engine.weights.sources.safetensors import Tensors

Activation = Callable[[np.ndarray], np.ndarray]


def sigmoid(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-np.logaddexp(0, -values)))


# Each class in torch.nn, with the module that defines it.
_ACTIVATION_CLASSES: list[tuple[str, str, Activation]] = [
    ("linear", "Identity", np.asarray),
    ("activation", "ReLU", lambda values: np.maximum(values, 0)),
    ("activation", "Sigmoid", sigmoid),
    ("activation", "Tanh", np.tanh),
]
_ACTIVATIONS = {
    f"torch.nn.{prefix}{name}": function
    for module, name, function in _ACTIVATION_CLASSES
    for prefix in ("", f"modules.{module}.")
}
_MODES: dict[str, PoolingMode] = {"cls": "first", "max": "max", "mean": "mean", "lasttoken": "last"}
# Before there was `pooling_mode`, each mode had a flag.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_MODEL_CONFIG = "config_sentence_transformers.json"
_POOLED = "sentence_embedding"  # what the modules call the pooled vector
_LOADING_OPTIONS = ("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs")


@dataclass(frozen=True, eq=False)
class Dense:
    """A projection of the pooled vector."""

    path: str  # of its folder
    weight: np.ndarray
    bias: np.ndarray
    activation: Activation

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        return self.activation(np.einsum("oi,i->o", self.weight, vector) + self.bias)


@dataclass(frozen=True)
class Pipeline:
    """How a text is prepared for the model, and how the model's states become an embedding or a score."""

    mode: PoolingMode
    normalizes: bool = False
    max_length: int | None = None  # in tokens
    lower_cases: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # instructions to put before a text, by name
    default_prompt: str = ""
    pools_prompt: bool = True
    projections: tuple[Dense, ...] = ()
    kept_dimensions: int | None = None  # The vector is cut to these last of all, after it is normalised.
    score_activation: Activation = sigmoid


def _fields(folder: ModelFolder, name: str) -> ConfigFields:
    return ConfigFields(checks.json_object(folder.path / name), name)


def _optional_size(fields: ConfigFields, key: str) -> int | None:
    return None if fields.values.get(key) is None else fields.size(key)


def _read_modules(folder: ModelFolder) -> list[tuple[str, str]]:
    """The class and the folder of each module after the model itself."""
    try:
        listed = [(str(entry["type"]), entry["path"]) for entry in json.loads((folder.path / MODULES).read_bytes())]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(
            f"{folder.path / MODULES} must be a JSON list of modules, each with a type and a path"
        ) from error
    modules: list[tuple[str, str]] = []
    for type_name, path in listed:
        kind = type_name.rpartition(".")[2]
        known = ("Transformer", "Pooling", "Dense", "Dropout", "Normalize")
        if not type_name.startswith("sentence_transformers.") or kind not in known:
            raise ValueError(f"the module {type_name!r} in {MODULES} is not supported; these are: {', '.join(known)}")
        is_usual = path == "" if kind == "Transformer" else PurePosixPath("/", str(path)).match(f"/*_{kind}")
        if not is_usual or str(path).startswith("/"):
            usual = "" if kind == "Transformer" else f"{len(modules)}_{kind}"
            raise ValueError(
                f"the path {path!r} of the {kind} in {MODULES} is not supported; it must be like {usual!r}"
            )
        if kind != "Dropout":
            modules.append((kind, path))
    if not modules or modules[0][0] != "Transformer":
        raise ValueError(f"{MODULES} must begin with a Transformer")
    return modules[1:]


def _with_text_settings(pipeline: Pipeline, folder: ModelFolder, scores: bool) -> Pipeline:
    names = sorted(file.name for file in folder.path.glob("sentence_*_config.json"))
    fields = _fields(folder, names[0] if names else "sentence_bert_config.json")
    fields.require(transformer_task="sequence-classification" if scores else "feature-extraction")
    fields.require(module_output_name="scores" if scores else "token_embeddings", processing_kwargs={})
    fields.require(query_length=None, document_length=None, query_expansion=None, tokenizer_name_or_path=None)
    fields.require(**{key: {} for key in _LOADING_OPTIONS})
    modalities = ConfigFields(fields.values.get("modality_config") or {}, f"modality_config in {fields.place}")
    if "message" in modalities.values:
        raise ValueError(f"'message' in {modalities.place} is not supported: it puts each text in the chat template")
    lower_cases = fields.flag("do_lower_case", False)
    return replace(pipeline, max_length=_optional_size(fields, "max_seq_length"), lower_cases=lower_cases)


def _with_model_settings(pipeline: Pipeline, folder: ModelFolder, scores: bool) -> Pipeline:
    fields = _fields(folder, _MODEL_CONFIG)
    fields.require(model_type="CrossEncoder" if scores else "SentenceTransformer")
    stored = ConfigFields(fields.values.get("prompts") or {}, f"prompts in {_MODEL_CONFIG}").values
    prompts = {name: text or "" for name, text in stored.items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise ValueError(f"each of the prompts in {_MODEL_CONFIG} must be a string")
    if fields.values.get("default_prompt_name") is not None:
        pipeline = replace(pipeline, default_prompt=fields.choice("default_prompt_name", prompts))
    if fields.values.get("activation_fn") is not None:
        pipeline = replace(pipeline, score_activation=fields.choice("activation_fn", _ACTIVATIONS))
    return replace(pipeline, prompts=prompts, kept_dimensions=_optional_size(fields, "truncate_dim"))


def _with_pooling(pipeline: Pipeline, fields: ConfigFields) -> Pipeline:
    flagged = [mode for key, mode in _MODE_FLAGS.items() if fields.flag(key, False)]
    modes = fields.values.get("pooling_mode") or flagged or "mean"
    named = fields.with_values(pooling_mode=modes[0] if isinstance(modes, list) and len(modes) == 1 else modes)
    return replace(
        pipeline, mode=named.choice("pooling_mode", _MODES), pools_prompt=fields.flag("include_prompt", True)
    )


def _read_dense(folder: ModelFolder, path: str, inputs: int) -> Dense:
    fields = ConfigFields(folder.read_json(f"{path}/config.json"), f"{path}/config.json")
    fields.require(module_input_name=_POOLED, module_output_name=_POOLED, use_residual=False)
    activation = fields.choice("activation_function", _ACTIVATIONS, "torch.nn.Tanh")
    outputs = fields.size("out_features")
    name = f"{path}/model.safetensors"
    if folder.snapshot:
        folder.snapshot.fetch([name])
    if not (folder.path / name).is_file():
        raise ValueError(f"{folder.hub_name or folder.path} has no {name}; only safetensors weights can be loaded")
    tensors = Tensors([folder.path / name])
    weight = tensors.claim("linear.weight", (outputs, inputs))()
    bias = tensors.claim("linear.bias", (outputs,))() if fields.flag("bias", True) else np.zeros(outputs)
    return Dense(path, weight.astype(np.float64), bias.astype(np.float64), activation)


def _order_refusal(modules: list[tuple[str, str]], supported: str) -> ValueError:
    order = ", ".join(["Transformer", *(kind for kind, _ in modules)])
    return ValueError(f"the modules {order} in {MODULES} are not supported; {supported}")


def read_embedder(folder: ModelFolder, width: int) -> Pipeline:
    """The pipeline of a folder that has modules.json. `width` is that of the model's states."""
    modules = _read_modules(folder)
    normalizes = bool(modules) and modules[-1][0] == "Normalize"
    middle = modules[:-1] if normalizes else modules
    if [kind for kind, _ in middle] != ["Pooling", *["Dense"] * (len(middle) - 1)]:
        raise _order_refusal(modules, "the order must be Transformer, Pooling, any Dense, and perhaps Normalize")
    if normalizes:
        _fields(folder, f"{modules[-1][1]}/config.json").require(module_input_name=_POOLED, module_output_name=_POOLED)
    pipeline = _with_text_settings(Pipeline("mean", normalizes), folder, scores=False)
    pipeline = _with_model_settings(pipeline, folder, scores=False)
    pooling_config = f"{middle[0][1]}/config.json"
    pipeline = _with_pooling(pipeline, ConfigFields(folder.read_json(pooling_config), pooling_config))
    for _, path in middle[1:]:
        dense = _read_dense(folder, path, width)
        width = len(dense.bias)
        pipeline = replace(pipeline, projections=(*pipeline.projections, dense))
    return pipeline


def read_cross_encoder(folder: ModelFolder) -> Pipeline:
    """The pipeline of a model whose head scores a pair. Older ones name their activation in config.json."""
    nested = ConfigFields(folder.config.get("sentence_transformers") or {}, "sentence_transformers in config.json")
    if "activation_fn" in nested.values:
        activation = nested.choice("activation_fn", _ACTIVATIONS, "torch.nn.Sigmoid")
    else:
        key = "sbert_ce_default_activation_function"
        activation = ConfigFields(folder.config).choice(key, _ACTIVATIONS, "torch.nn.Sigmoid")
    pipeline = Pipeline("first", score_activation=activation)
    if not (folder.path / MODULES).exists():
        return pipeline
    if modules := _read_modules(folder):
        raise _order_refusal(modules, "a model for sequence classification must be the only one")
    return _with_model_settings(_with_text_settings(pipeline, folder, scores=True), folder, scores=True)


def module_files(pipeline: Pipeline, width: int) -> dict[str, bytes]:
    """modules.json and the pooling's config for an embedder, for when the folder's own do not describe it."""
    normalize = [("Normalize", f"{len(pipeline.projections) + 2}_Normalize")] if pipeline.normalizes else []
    projections = [("Dense", dense.path) for dense in pipeline.projections]
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), *projections, *normalize]
    contents: dict[str, Any] = {
        MODULES: [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(modules)
        ],
        "1_Pooling/config.json": {
            "word_embedding_dimension": width,
            **{key: _MODES.get(mode) == pipeline.mode for key, mode in _MODE_FLAGS.items()},
            "include_prompt": pipeline.pools_prompt,
        },
    }
    return {name: json.dumps(content, indent=2).encode() for name, content in contents.items()}
