"""Decides where a model's weights come from, and whether they are quantised as they load."""

from dataclasses import dataclass

from jax_engine.model.decoder import Decoder
from jax_engine.weights.folder import ModelFolder
from jax_engine.weights.loading import Checkpoint, weight_bytes
from jax_engine.weights.quantization.choose import read_scheme
from jax_engine.weights.quantization.recipe import BITS, quantized_bytes
from jax_engine.weights.quantization.rounding import FP8_BY_CHANNEL, RoundedCheckpoint, Rounding, with_rounded_shapes
from jax_engine.weights.sources.dummy import DummyCheckpoint
from jax_engine.weights.sources.hugging_face import HuggingFaceCheckpoint
from jax_engine.weights.sources.safetensors import Tensors
from jax_engine.weights.sources.saved import SavedCheckpoint


@dataclass(frozen=True)
class WeightSource:
    """A checkpoint that is ready to load, and what can be known about it before any weight is read."""

    checkpoint: Checkpoint
    quantization: str | None  # of the loaded model, whether it is stored so or quantised on the way
    bits: int | None  # It is set only if the weights are to be quantised to integers as they load.
    expected_bytes: int  # an estimate for the loaded weights, which is near enough to size the KV pool


def _check_quantization(wanted: str | None, stored: str | None) -> None:
    allowed = (None, stored) if stored else (None, "fp8", *BITS)
    if wanted not in allowed:
        fact = f"is already quantised with {stored}" if stored else "has no quantization_config"
        raise ValueError(f"quantization is {wanted!r}, but this checkpoint {fact}")


def _rounded(checkpoint: Checkpoint, model: Decoder, quantization: str, rounding: Rounding) -> WeightSource:
    expected_bytes = weight_bytes(with_rounded_shapes(model, rounding))
    return WeightSource(RoundedCheckpoint(checkpoint, rounding), quantization, None, expected_bytes)


def _from_floats(checkpoint: Checkpoint, model: Decoder, quantization: str | None) -> WeightSource:
    if quantization is None:
        return WeightSource(checkpoint, None, None, weight_bytes(model))
    if quantization == "fp8":
        return _rounded(checkpoint, model, quantization, FP8_BY_CHANNEL)
    bits = BITS[quantization]
    return WeightSource(checkpoint, quantization, bits, quantized_bytes(model, bits))


def _open_saved(folder: ModelFolder, model: Decoder, quantization: str | None, dummy: bool) -> WeightSource:
    saved = SavedCheckpoint(folder)
    _check_quantization(quantization, saved.quantization)
    if not saved.quantization:
        return _from_floats(DummyCheckpoint() if dummy else saved, model, quantization)
    if dummy:
        raise ValueError(f"load_format='dummy' takes no checkpoint that is already quantised with {saved.quantization}")
    return WeightSource(saved, saved.quantization, None, saved.stored_bytes)


def _open_gguf(folder: ModelFolder, model: Decoder, quantization: str | None, dummy: bool) -> WeightSource:
    from jax_engine.weights.sources.gguf.checkpoint import GgufCheckpoint  # It imports the gguf library.

    assert folder.gguf
    header = folder.gguf.header
    if not header.is_quantized:
        quantization = None if quantization == "gguf" else quantization  # vLLM calls any GGUF file that.
        _check_quantization(quantization, None)
        return _from_floats(DummyCheckpoint() if dummy else GgufCheckpoint(header, model), model, quantization)
    _check_quantization(quantization, "gguf")
    if dummy:
        raise ValueError("load_format='dummy' takes no checkpoint that is already quantised with gguf")
    checkpoint = GgufCheckpoint(header, model)
    return WeightSource(checkpoint, "gguf", None, checkpoint.expected_bytes)


def open_weights(folder: ModelFolder, model: Decoder, quantization: str | None, dummy: bool) -> WeightSource:
    if folder.is_saved:
        return _open_saved(folder, model, quantization, dummy)
    if folder.gguf:
        return _open_gguf(folder, model, quantization, dummy)
    quantization_config = folder.merged_config.get("quantization_config")
    scheme = None if quantization_config is None else read_scheme(quantization_config)
    _check_quantization(quantization, scheme.name if scheme else None)
    if scheme and dummy:
        if scheme.rounding:
            return _rounded(DummyCheckpoint(), model, scheme.name, scheme.rounding)
        raise ValueError(
            "load_format='dummy' takes no quantization_config but that of one FP8 or FP4 format; "
            "remove it and set quantization instead"
        )
    files = [] if dummy else folder.weight_files()
    tensors = Tensors(files)
    if not scheme and any(name.endswith(".qweight") for name in tensors.unclaimed):
        raise ValueError(
            "the weights are quantised, but config.json has no quantization_config; as in transformers, a separate "
            "quantize_config.json or quant_config.json is not read, so copy its settings there with a quant_method"
        )
    if not scheme and any(name.endswith((".weight_scale", ".weight_scale_inv")) for name in tensors.unclaimed):
        raise ValueError(
            "the weights are quantised, but config.json has no quantization_config, "
            "and there is no hf_quant_config.json"
        )
    checkpoint = DummyCheckpoint() if dummy else HuggingFaceCheckpoint(tensors, model.architecture, scheme)
    if scheme:
        return WeightSource(checkpoint, scheme.name, None, sum(file.stat().st_size for file in files))
    return _from_floats(checkpoint, model, quantization)
