"""Loads the compiled kernels and registers them with XLA."""

import ctypes
from functools import cache
from pathlib import Path

import jax

from jax_engine.kernels.cpu.sources import INSTRUCTION_SETS, source_hash

_PATH = Path(__file__).with_name("libkernels.so")
_HANDLERS = (
    "linear",
    "quantize",
    "route",
    "sort_by_expert",
    "combine",
    "norm",
    "gated_norm",
    "attend",
    "attend_bidirectional",
    "attend_block",
    "convolve",
    "recur",
    "sample",
    "allocate",
    "pack",
)


class LibraryError(Exception):
    """The native kernels cannot be used in this installation."""


@cache
def load_library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(_PATH))
    except OSError as error:
        raise LibraryError(f"{error}; install GCC 10 or newer, then reinstall jax-engine with `pip -v`") from error
    library.jax_engine_source_hash.restype = ctypes.c_char_p
    if library.jax_engine_source_hash().decode() != source_hash():
        raise LibraryError(f"{_PATH} was built from other sources; reinstall jax-engine")
    library.jax_engine_supports.restype = ctypes.c_bool
    for handler in _HANDLERS:
        name = f"jax_engine_{handler}"
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    return library


def supported_instruction_sets() -> list[str]:
    """Lists the instruction sets that this processor can run, with the fastest last."""
    return [name for name in INSTRUCTION_SETS if load_library().jax_engine_supports(name.encode())]
