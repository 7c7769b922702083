"""Writes the Python code for the schemas in this folder: `python proto/generate.py [ROOT]`."""

import sys
from importlib.resources import files
from pathlib import Path

from grpc_tools import protoc

HERE = Path(__file__).resolve().parent
PACKAGE = "jax_engine/serve/generated"


def generate(root: Path) -> int:
    outputs = [f"--{kind}_out={root}" for kind in ("python", "pyi", "grpc_python")]
    # Mapping the folder to the package's path makes the generated imports absolute.
    includes = [f"-I{PACKAGE}={HERE}", f"-I{files('grpc_tools') / '_proto'}"]
    return protoc.main(["protoc", *includes, *outputs, *map(str, sorted(HERE.glob("*.proto")))])


if __name__ == "__main__":
    sys.exit(generate(Path(sys.argv[1]) if len(sys.argv) > 1 else HERE.parent))
