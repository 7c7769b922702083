"""A forked child has the engine's objects but none of its threads."""

import subprocess
import sys

# The child runs our finalizers and exit handlers, but not JAX's teardown, which crashes in any forked process. An alarm
# ends it if it hangs.
SCRIPT = """
import asyncio, atexit, os, signal, sys, threading
import jax
atexit.register(lambda: (sys.stdout.flush(), os._exit(0)))
from jax_engine import LLM, SamplingParams, StructuredOutputsParams

folder, target = sys.argv[1:]
llm = LLM(folder, kernel_backend="cpu", max_model_len=64, max_num_seqs=1, max_num_batched_tokens=1)
params = SamplingParams(temperature=0, max_tokens=40, structured_outputs=StructuredOutputsParams(regex="[ab]+"))
before = llm.generate("a", params, use_tqdm=False)[0].outputs[0].text
engine = llm._instance.engine
resume, held = threading.Event(), threading.Event()
engine.call(resume.wait)
streams = [llm.stream("a", params) for _ in range(3)]

def hold_gate():
    with engine._gate:
        held.set()
        resume.wait()

threading.Thread(target=hold_gate).start()
held.wait()
if not os.fork():
    signal.alarm(30)
    for use in [
        lambda: llm.generate("a"),
        lambda: asyncio.run(llm.agenerate("a")),
        lambda: llm.stream("a"),
        lambda: next(streams[0]),
        lambda: asyncio.run(streams[1].__anext__()),
        llm.weights,
        lambda: llm.update_weights({}),
        lambda: llm.save(target),
        llm.sleep,
        llm.reset_prefix_cache,
        lambda: LLM(folder),
    ]:
        try:
            use()
        except RuntimeError as error:
            print("spawn" in str(error), end=" ")
    assert "LLM" in repr(llm)
    streams.clear()
    llm._live.close()
    sys.exit()
status = os.wait()[1]
resume.set()
print(status, "".join(delta.text for delta in streams[2]) == before)
"""


def test_every_use_in_a_forked_child_says_to_spawn_and_the_parent_goes_on(tiny_folder, tmp_path):
    command = [sys.executable, "-c", SCRIPT, tiny_folder, tmp_path / "saved"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.stdout == "True " * 11 + "0 True\n", result.stderr
    assert not (tmp_path / "saved").exists()
