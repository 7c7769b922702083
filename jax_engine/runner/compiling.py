"""How XLA compiles the step: with which options, and several programs at once."""

import threading
from collections.abc import Iterable

from jax.stages import Compiled, Lowered

from jax_engine.kernels.cpu.allowance import usable_cores, usable_memory

# With these, a program's bits follow from its source and the card, and not from timings taken while it compiles.
# Two options are left out on purpose:
# - `xla_gpu_exclude_nondeterministic_ops` would put a sort before each scatter. Our scatters do not depend on their
#   order: they add only zeros and ones to one place, and overwrite one place twice only for padding.
# - Collectives stay outside CUDA graphs, as is XLA's default, since its users report that they can hang inside one.
GPU_OPTIONS: dict[str, bool | int | str] = {
    "xla_gpu_autotune_level": 0,
    # Without autotuning, XLA's own matmuls use one tile size for every shape. cuBLAS chooses by shape.
    "xla_gpu_enable_triton_gemm": False,
    # Otherwise a host could wait for the others, which may be compiling another program.
    "xla_gpu_shard_autotuning": False,
    # Otherwise a fusion may drop a rounding to bfloat16.
    "xla_allow_excess_precision": False,
    # Once the weights and the pool fill 80% of a card, XLA would compute values twice to save memory.
    "xla_disable_hlo_passes": "rematerialization",
}

_MAX_THREADS = 8  # One thread lowers the programs, and it cannot keep more of them busy.
_BYTES_PER_THREAD = 2 * 2**30  # of the host's memory


def _thread_count() -> int:
    return max(min(_MAX_THREADS, usable_cores(), usable_memory() // _BYTES_PER_THREAD), 1)


def compile_in_parallel(programs: Iterable[Lowered]) -> list[Compiled]:
    """Compiles programs on several threads. Pass an iterator that lowers them as it goes.

    Lowering holds the GIL, so it stays on the caller's thread. After an error or Ctrl-C no more compilations start, and
    this waits for those that have, since XLA cannot be interrupted. The threads are daemons, unlike an executor's, so
    they do not hold up a server that is told to stop meanwhile.
    """
    free_threads = threading.Semaphore(_thread_count())
    threads: list[threading.Thread] = []
    compiled: dict[int, Compiled] = {}
    errors: list[BaseException] = []

    def work(index: int, program: Lowered) -> None:
        try:
            compiled[index] = program.compile()
        except BaseException as error:
            errors.append(error)
        finally:
            free_threads.release()

    try:
        for index, program in enumerate(programs):
            free_threads.acquire()
            if errors:
                break
            thread = threading.Thread(target=work, args=(index, program), name="jax-engine-compile", daemon=True)
            thread.start()
            threads.append(thread)
    finally:
        for thread in threads:
            thread.join()
    if errors:
        raise errors[0]
    return [compiled[index] for index in range(len(threads))]
