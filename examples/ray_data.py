"""Continues the prompts of a JSONL file on Ray Data: `python examples/ray_data.py MODEL PROMPTS OUTPUT_FOLDER`."""

import argparse

import ray

from jax_engine import SamplingParams
from jax_engine.ray import Generate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("prompts", help='lines like {"prompt": "Once", "sampling_params": {"seed": 1}}')
parser.add_argument("output")
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--cpus", type=int, default=1, help="for each worker")
parser.add_argument("--gpus", type=int, default=0, help="for each worker")
arguments = parser.parse_args()

# The prompts are read first, because the workers may take every core, and a later read would then never be scheduled.
prompts = ray.data.read_json(arguments.prompts, lines=True).repartition(4 * arguments.workers).materialize()
answers = prompts.map_batches(
    Generate,
    fn_constructor_kwargs={
        "model": arguments.model,
        "sampling_params": SamplingParams(temperature=0.7, max_tokens=64),
        "tensor_parallel_size": max(arguments.gpus, 1),
    },
    batch_size=512,
    compute=ray.data.ActorPoolStrategy(size=arguments.workers),
    num_cpus=arguments.cpus,
    num_gpus=arguments.gpus,
    runtime_env={"env_vars": {"JAX_ENGINE_CPU_THREADS": str(arguments.cpus)}},
)
answers.materialize().write_json(arguments.output)
