"""The real `jax-engine serve` process: its flags, signals and exit status."""

import signal
import subprocess
import sys

from grpc import StatusCode

from tests.serve.rig import MAIN, PATIENCE, ROOT, completes, environment, refusal, served, solo

BREAK_THE_STEP = """
from jax_engine.core.loop import EngineLoop
def step(self):
    raise RuntimeError("the device is gone")
EngineLoop.step = step
"""


def repeated(client):
    """The final messages of one prompt, sent twice."""
    return [completes(client.generate(n=2))[0] for _ in range(2)]


def test_default_scope_shares_no_cached_prompt_and_says_so(real_server):
    _, client, log = real_server
    assert [final.cached_tokens for final in repeated(client)] == [0, 0]
    assert "--prefix-cache-scope key" in log.read_text()


def test_key_scope_shares_prompts_and_sigterm_gives_every_stream_its_final_messages(tiny_folder, cache, tiny_llm):
    with served(tiny_folder, cache, "--prefix-cache-scope", "key", "--shutdown-timeout", "0") as (process, client, log):
        first, second = repeated(client)
        assert (first.cached_tokens, second.cached_tokens) == (0, 32)
        assert second.output_ids == solo(tiny_llm).outputs[0].token_ids

        stream = client.generate(n=500, max_tokens=400)
        assert next(stream).HasField("chunk")
        process.send_signal(signal.SIGTERM)
        finals = completes(stream)
        assert [final.index for final in finals] == list(range(500))
        assert finals[-1].finish_reason == "abort"
        assert process.wait(PATIENCE) == 0
        assert "Traceback" not in log.read_text()


def test_step_that_raises_makes_the_process_exit_with_an_error(tiny_folder, cache):
    with served(tiny_folder, cache, prelude=BREAK_THE_STEP) as (process, client, log):
        assert refusal(client.generate())[0] == StatusCode.UNAVAILABLE
        assert process.wait(PATIENCE) == 1
        assert log.read_text().splitlines()[-1].startswith("jax-engine: error: the engine failed")


def test_port_in_use_is_one_line(real_server, tiny_folder, cache):
    address = real_server[1].address
    command = [sys.executable, "-c", MAIN, "serve", tiny_folder, "--port", "0", "--grpc-port", address.split(":")[1]]
    ended = subprocess.run(command, capture_output=True, text=True, env=environment(cache), cwd=ROOT, timeout=PATIENCE)
    (line,) = ended.stderr.splitlines()
    assert ended.returncode == 1
    assert f"cannot listen on {address}: the port is in use" in line


def test_example_client_prints_the_python_apis_answer(real_server, tiny_llm, cache):
    command = [sys.executable, "examples/grpc_client.py", real_server[1].address, "Hello"]
    direct = environment(cache) | {"no_grpc_proxy": "127.0.0.1"}
    printed = subprocess.check_output(command, env=direct, cwd=ROOT, timeout=PATIENCE).decode()
    expected = solo(tiny_llm, "Hello", temperature=0, max_tokens=32, ignore_eos=False).outputs[0]
    assert printed == f"{expected.text}\n[{len(expected.token_ids)} tokens, {expected.finish_reason}]\n"
