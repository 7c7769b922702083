"""Imports run one way, as docs/architecture.md draws them. Those inside functions count too."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import jax_engine

PACKAGE = Path(jax_engine.__file__).parent
# A part may import only those on later lines.
LAYERS = [
    {"cli", "ray", "__init__"},
    {"serve"},
    {"api"},
    {"text", "runner"},
    {"media", "weights"},
    {"model"},
    {"core", "kernels"},
    {"__version__"},
]
DEPTHS = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}
HOST_HALF = {"core", "text", "media", "serve"}
DEVICE_HALF = {"runner", "weights", "model", "kernels"}
SHARED_CORE = {
    "checks",
    "config",
    "speculative_config",
    "images",
    "limits",
    "plan",
}  # all that the device half may import of it


def imports():
    """Pairs of a file and the dotted name of something that it imports."""
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{file} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((file.relative_to(PACKAGE), prefix + alias.name) for alias in node.names)


def is_allowed(file, name):
    own, (package, part, module, *_) = file.parts[0].removesuffix(".py"), [*name.split("."), "", ""]
    if package != "jax_engine":
        return package not in {"torch", "transformers"} | ({"jax", "flax"} if own in HOST_HALF else set())
    if own in DEVICE_HALF and part == "core" and module not in SHARED_CORE:
        return False
    if (own in ("text", "media") and part in DEVICE_HALF) or (own in DEVICE_HALF and part == "media"):
        return False
    return part == own or DEPTHS[part] > DEPTHS[own]


def test_every_import_runs_downwards():
    assert [(str(file), name) for file, name in imports() if not is_allowed(file, name)] == []


def test_only_the_public_modules_stand_at_the_top():
    assert {file.name for file in PACKAGE.glob("*.py")} == {"__init__.py", "ray.py"}


def test_tests_share_code_only_through_support_modules():
    shared = re.compile(r"^\s*(from|import) tests\b.*\b(test_\w+|conftest)\b", re.MULTILINE)
    assert [str(file) for file in Path(__file__).parent.rglob("*.py") if shared.search(file.read_text())] == []


def test_a_mistake_on_the_command_line_is_told_before_the_slow_imports():
    code = "import sys, jax_engine.cli.main; print(*{'jax', 'orbax', 'fastapi', 'grpc', 'aiohttp'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


BARE_MACHINE = """
import importlib.metadata, pathlib, sys

# Importing a module that is None here fails, as it does when its package is not installed.
sys.modules.update(dict.fromkeys(["beartype", "grpc_health", "llguidance", "PIL", "pydantic", "fastapi"]))
find = importlib.metadata.Distribution.from_name
importlib.metadata.Distribution.from_name = lambda name: find(name.replace("engine", "engine-uninstalled"))

from jax_engine import LLM, SamplingParams
from jax_engine.kernels.cpu import library

library._PATH = pathlib.Path(sys.argv[1], "absent.so")
llm = LLM(sys.argv[1], load_format="dummy", max_num_batched_tokens=8)
params = SamplingParams(max_tokens=3, ignore_eos=True, logprobs=1)
(result,) = llm.generate({"prompt_token_ids": [1, 2]}, params, use_tqdm=False)
print(llm.config.kernel_backend, len(result.outputs[0].token_ids))
"""


def test_a_checkout_generates_with_no_installation_native_library_or_serving_package(tiny_folder):
    output = subprocess.check_output([sys.executable, "-c", BARE_MACHINE, tiny_folder], text=True, cwd=PACKAGE.parent)
    assert output.split() == ["xla", "3"]
