"""The parts of benchmarks/gpu.py. A stage is waves of jobs, a job is a process, and a job records cases."""

import os
from importlib import metadata
from pathlib import Path

CUDA_TOOLKIT = Path("/usr/local/cuda")

# JAX reads this as it is imported. With NVIDIA's other wheels but not nvcc's, it would look in a folder named "None".
if (CUDA_TOOLKIT / "nvvm").is_dir() and not any(metadata.distributions(name="nvidia-cuda-nvcc")):
    os.environ.setdefault("CUDA_ROOT", str(CUDA_TOOLKIT))
