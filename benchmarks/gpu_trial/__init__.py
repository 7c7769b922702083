"""The parts of benchmarks/gpu.py. A stage is waves of jobs, a job is a process, and a job records cases."""
