"""Builds the native CPU kernels. Everything else is in pyproject.toml."""

import importlib.util
import os
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from packaging.tags import platform_tags
from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCES = runpy.run_path("jax_engine/kernels/cpu/sources.py")
FOLDER = "jax_engine/kernels/cpu/native"
# Contraction would let the compiler choose where to round, and choose differently for tiles of different heights.
FLAGS = ["-std=c++17", "-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-pthread"]
FLAGS += ["-Wno-uninitialized", "-Wno-maybe-uninitialized"]  # GCC 12 reports its own AVX-512 header.


class BuildKernels(build_ext):
    """Compiles kernels.cpp once for each instruction set, into a plain shared library that ctypes loads."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, extension: Extension) -> None:
        jaxlib = importlib.util.find_spec("jaxlib")
        assert jaxlib and jaxlib.origin, "jaxlib is a build requirement"
        headers = ["-isystem", str(Path(jaxlib.origin).parent / "include")]
        units = [("ffi", "ffi.cpp", [*headers, f'-DSOURCE_HASH="{SOURCES["source_hash"]()}"'])]
        units += [("threads", "threads.cpp", [])]
        units += [
            (name, "kernels.cpp", [*flags, f"-DINSTRUCTION_SET={name}"])
            for name, flags in SOURCES["INSTRUCTION_SETS"].items()
        ]

        def compile_unit(unit: tuple[str, str, list[str]]) -> str:
            name, source, flags = unit
            folder = os.path.join(self.build_temp, name)
            return self.compiler.compile([f"{FOLDER}/{source}"], folder, extra_postargs=FLAGS + flags)[0]

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_unit, units))
        target = self.get_ext_fullpath(extension.name)
        self.compiler.link_shared_object(objects, target, extra_postargs=["-pthread"], target_lang="c++")


class BuildWheel(bdist_wheel):
    """Indexes refuse the tag linux_x86_64. This one names the C library that the kernels were linked against."""

    def get_tag(self) -> tuple[str, str, str]:
        python, abi, platform = super().get_tag()
        architecture = platform.removeprefix("linux")
        newest_first = (tag for tag in platform_tags() if tag.startswith(("manylinux_", "musllinux_")))
        return python, abi, next((tag for tag in newest_first if tag.endswith(architecture)), platform)


# The library calls nothing of Python's, but each Python below this one may have a JAX that is too old to load it.
OLDEST_PYTHON = "cp311" if sys.version_info < (3, 15) else "cp315"

setup(
    # Without a compiler the install still succeeds, and the engine warns that it runs on XLA.
    ext_modules=[Extension("jax_engine.kernels.cpu.libkernels", [f"{FOLDER}/ffi.cpp"], optional=True)],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": BuildWheel},
    options={"bdist_wheel": {"py_limited_api": OLDEST_PYTHON}, "build_ext": {"force": True}},
)
