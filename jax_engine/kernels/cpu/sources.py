"""What the native library is built from. setup.py reads this file too, so it must not import the package."""

import hashlib
import sysconfig
from pathlib import Path

FOLDER = Path(__file__).parent / "native"

_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]  # Every processor with AVX2 has F16C.
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]

# Compiler flags by name, from the slowest to the fastest. native/ffi.cpp knows which of them a processor can run.
_EXTENSIONS = {
    "linux-x86_64": {
        "avx2": _AVX2,
        "avx512": _AVX512,
        "avx512_vnni": [*_AVX512, "-mavx512vnni"],
        "avx512_bf16": [*_AVX512, "-mavx512vnni", "-mavx512bf16"],
    },
    "linux-aarch64": {"neon_dotprod": ["-march=armv8.2-a+dotprod"]},
}
# Every platform has the compiler's default, which on Arm is NEON.
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": [], **_EXTENSIONS.get(sysconfig.get_platform(), {})}


def source_hash() -> str:
    """The build stores this hash in the library, so that an editable install notices when it is out of date."""
    files = sorted([*FOLDER.glob("*.h"), *FOLDER.glob("*.cpp")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
