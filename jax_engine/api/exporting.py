"""Saves what other libraries open: a model as a Hugging Face folder, and an adapter as a PEFT folder.

Their files are written in a hidden folder inside the destination, and move out of it once all are on the disk. The
config moves last, so nothing opens a folder that is not whole.
"""

import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jax_engine.api import saving
from jax_engine.api.instance import ModelInstance
from jax_engine.core.settings import one_of

if TYPE_CHECKING:
    from jax_engine.model.architecture import Architecture
    from jax_engine.weights.adapters.adapter import Adapter

logger = logging.getLogger(__name__)

Target = str | os.PathLike[str]
_UNFINISHED = ".jax-engine-unfinished"
# These describe files of the source that the new folder does not have.
_SOURCE_KEYS = ("auto_map", "transformers_weights")


def _empty_destination(target: Target) -> Path:
    path = saving.local_path(target)
    if path.exists() and (not path.is_dir() or any(entry.name != _UNFINISHED for entry in path.iterdir())):
        raise ValueError(f"{os.fspath(target)} already holds something; give a new or empty folder")
    return path


def _publish(path: Path, config_name: str, check: Callable[[Path], Path], write: Callable[[Path], None]) -> None:
    """`check` runs again under the lock, since another save may have ended meanwhile."""
    is_new = not path.exists()
    unfinished = path / _UNFINISHED
    with saving.locked(path):
        check(path)
        try:
            shutil.rmtree(unfinished, ignore_errors=True)  # A save that was killed left it.
            unfinished.mkdir()
            write(unfinished)
            saving.flush(*unfinished.rglob("*"))
            config = path / config_name
            if config.exists() and config.read_bytes() != (unfinished / config_name).read_bytes():
                config.unlink()  # The old config must never describe the new weights.
            for entry in sorted(unfinished.iterdir(), key=lambda entry: entry.name == config_name):
                entry.replace(path / entry.name)
            saving.flush(path)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
            if is_new:
                with suppress(OSError):  # It is not empty if the save succeeded.
                    path.rmdir()


def _hugging_face_config(instance: ModelInstance) -> dict[str, Any]:
    """The config of what the engine holds, which has no audio tower, and perhaps no image encoder either."""
    from jax_engine.model.families import without_towers
    from jax_engine.weights.kv_scales import CONFIG_KEY

    config = saving.saved_config(instance)
    if not instance.limits.images:
        config = without_towers(config)
    elif config.get("audio_config"):
        logger.warning("Saving this model without its audio tower")
        config["audio_config"] = None
    return {key: value for key, value in config.items() if key not in (*_SOURCE_KEYS, CONFIG_KEY)} | {
        "dtype": instance.config.dtype
    }


def _save_hugging_face(instance: ModelInstance, target: Target) -> None:
    # These import JAX, and the command line uses this module to check a path before that slow import.
    from jax_engine.model.config_fields import ConfigFields
    from jax_engine.model.families import read_architecture
    from jax_engine.model.rope import rope_type
    from jax_engine.weights.modules import modules_of
    from jax_engine.weights.writing import stored_tensors, write_shards

    path = _empty_destination(target)
    store = instance.runner.store
    source = store.unfilled.architecture
    config = _hugging_face_config(instance)
    architecture = read_architecture(config, pools=source.pools, images=source.images is not None)
    dtype = instance.config.dtype
    if rope_type(ConfigFields(config)) == "divided":
        raise ValueError(
            "transformers has no RoPE for a GGUF file's rope_freqs.weight, so this model cannot be saved in the "
            "huggingface format; load it from its safetensors instead"
        )
    if source.family != architecture.family:
        logger.warning("Saving only the text model of this %s, as a %s", source.class_name, architecture.class_name)
    if instance.config.quantization:
        logger.warning("Expanding the %s weights to %s for transformers", instance.config.quantization, dtype)

    def write(folder: Path) -> None:
        saving.write_files(folder, instance.files | {"config.json": saving.as_json(config)})
        modules = ((name, store.canonical(name)) for name in modules_of(store.unfilled))
        write_shards(folder, stored_tensors(architecture, modules, dtype))

    # On the engine's thread, no update of the weights can land between two modules.
    instance.engine.call(lambda: _publish(path, "config.json", _empty_destination, write)).result()


def save_adapter(adapter: "Adapter", architecture: "Architecture", target: Target) -> None:
    from jax_engine.weights.adapters.peft import CONFIG, WEIGHTS, write_peft

    def destination(target: Target) -> Path:
        path = saving.local_path(target)
        return path if any((path / name).is_file() for name in (CONFIG, WEIGHTS)) else _empty_destination(target)

    _publish(destination(target), CONFIG, destination, lambda folder: write_peft(folder, adapter, architecture))


class ModelFormat(NamedTuple):
    """A kind of folder that a model can be saved as."""

    destination: Callable[[Target], Path]  # It checks a path, which a command does before it loads the model.
    save: Callable[[ModelInstance, Target], None]
    keeps_quantization: bool


FORMATS = {
    "jax-engine": ModelFormat(saving.destination, saving.save, keeps_quantization=True),
    "huggingface": ModelFormat(_empty_destination, _save_hugging_face, keeps_quantization=False),
}


def model_format(name: object) -> ModelFormat:
    return FORMATS[one_of(*FORMATS)("format", name)]
