"""The parts of benchmarks/gpu.py.

One run of that command is a trial, and has stages. A stage runs waves in order, and a wave is a list of independent
jobs. Each job runs in a process of its own, and records cases in the journal. A case is one check or one timing.
"""

import os
from importlib import metadata
from pathlib import Path

CUDA_TOOLKIT = Path("/usr/local/cuda")

# JAX reads CUDA_ROOT as it is imported. If NVIDIA's wheels are installed without nvcc's, JAX would otherwise look for
# the toolkit in a folder named "None".
if (CUDA_TOOLKIT / "nvvm").is_dir() and not any(metadata.distributions(name="nvidia-cuda-nvcc")):
    os.environ.setdefault("CUDA_ROOT", str(CUDA_TOOLKIT))
