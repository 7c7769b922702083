"""One part of a saved checkpoint: a dict of arrays, in the format of an Orbax PyTree checkpoint.

It is read and written with TensorStore, in which Orbax keeps arrays. Orbax's own writer is collective: in a trainer of
several processes it waits for the others, writes NumPy arrays only on the first, and counts saves for its barriers.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

_CHUNK_BYTES = 2**28
_HANDLER = "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler"

# The name of every file and folder that a part may have, below the folder of all parts. Version 0.1.0 wrote with Orbax,
# which adds a folder for its process. A write that was killed leaves the names that end in "tmp" and "lock".
PART_ENTRY = re.compile(
    r"\d+(\.orbax-checkpoint-tmp)?(/ocdbt\.process_0)?"
    r"(/(_METADATA|_CHECKPOINT_METADATA|commit_success\.txt|manifest\.ocdbt|d|d/[0-9a-f]{32})(\.__lock)?)?"
)


def _store(folder: Path) -> Any:
    import tensorstore

    return tensorstore.KvStore.open({"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}}).result()


def start_reading(folder: Path, expected: Mapping[str, tuple[np.dtype[Any], tuple[int, ...]]]) -> dict[str, Any]:
    """A future for each named array, which must have the expected type and shape."""
    import tensorstore

    store = _store(folder)
    opening = {
        name: tensorstore.open({"driver": "zarr3"}, kvstore=store / f"{name}/", dtype=dtype, shape=shape, read=True)
        for name, (dtype, shape) in expected.items()
    }
    return {name: opened.result().read() for name, opened in opening.items()}


def _array_spec(array: np.ndarray) -> dict[str, Any]:
    """TensorStore's spec. A large array is cut by rows into Zarr chunks, since each is encoded whole in memory."""
    chunks = -(-array.nbytes // _CHUNK_BYTES)
    chunk_shape = [-(-len(array) // chunks), *array.shape[1:]]
    return {
        "driver": "zarr3",
        "store_data_equal_to_fill_value": True,  # Orbax takes a chunk that is left out for a lost one.
        "metadata": {
            "shape": array.shape,
            "data_type": array.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
        },
    }


def _tree_metadata(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The metadata that tells Orbax that the part is a flat dict of NumPy arrays."""
    leaves = {
        repr((name,)): {
            "key_metadata": [{"key": name, "key_type": 2}],
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
        for name in arrays
    }
    return {"tree_metadata": leaves, "use_ocdbt": True, "use_zarr3": True, "store_array_data_equal_to_fill_value": True}


def write_part(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    import tensorstore

    folder.mkdir(parents=True)
    try:
        store = _store(folder)
        with tensorstore.Transaction() as together:  # Without it, each array would get files of its own.
            for name, array in arrays.items():
                location = store / f"{name}/"
                created = tensorstore.open(_array_spec(array), kvstore=location, create=True, transaction=together)
                created.result().write(array, can_reference_source_data_indefinitely=True).result()
    except ValueError as error:  # TensorStore raises this even for a full disk.
        raise OSError(f"{folder} could not be written: {str(error).partition(' [')[0]}") from error
    (folder / "_METADATA").write_text(json.dumps(_tree_metadata(arrays)))
    (folder / "_CHECKPOINT_METADATA").write_text(json.dumps({"item_handlers": _HANDLER}))
    (folder / "commit_success.txt").touch()
