"""Two processes run one model."""

import json
import re
import signal

import grpc
import pytest

from jax_engine import LLM, SamplingParams
from tests import tiny, vision
from tests.answers import complete
from tests.oracle import cases
from tests.runner.cluster.hosts import ON_LOOPBACK
from tests.serve.rig import PROMPT, Client, answer, solo
from tests.vision_answers import SETTINGS

pytestmark = pytest.mark.usefixtures("quick_compilation")

SIZES = {"dtype": "float32", "max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 8, "max_logprobs": 0}
DENSE = tiny.LLAMA | {"num_hidden_layers": 1}

SCRIPT = """
import ast, hashlib, json, sys
from jax_engine import LLM, SamplingParams
from jax_engine.weights.placement.place import bytes_per_device
from jax_engine.runner import programs, start

def told(self, lowerings, compile=programs.Programs._compile):
    compile(self, lowerings)
    for key in lowerings if self.mesh.size > 1 else ():
        print("Compiled", hashlib.sha256(self.executables[key].as_text().encode()).hexdigest(), file=sys.stderr)

programs.Programs._compile = told
settings, params = map(ast.literal_eval, sys.argv[1:])
start.size_cache = lambda *_: [(9, 128, 0, 0), (7, 112, 0, 0)][settings["node_rank"]]
llm = LLM(**settings)
ask = lambda: llm.generate("ababababab", SamplingParams(**params), use_tqdm=False)[0].outputs[0].token_ids
said = {"pool": [llm.config.kv_cache_tokens, llm.config.max_model_len], "answers": [ask()], "refusals": []}
for call in (llm.weights, lambda: llm.update_weights({}), lambda: llm.sleep(2), lambda: llm.save("/dev/null/x")):
    try:
        call()
    except ValueError as error:
        said["refusals"].append(str(error).partition(" is not supported for a model over several hosts")[0])
store = llm._instance.runner.store  # An accelerator sizes its pool by tracing the placing of the weights.
assert bytes_per_device(store._predict_shapes(store.unfilled)) == bytes_per_device(store.placed())
llm.sleep()
llm.wake_up()
said["answers"].append(ask())
print(json.dumps(said))
unfinished = llm.stream("a", SamplingParams(max_tokens=100, ignore_eos=True))
next(unfinished)
"""


def serving(cluster, folder, *more):
    flags = [word for name, value in SIZES.items() for word in (f"--{name}", value)]
    for _ in range(2):
        cluster.command("serve", folder, "--port", 0, "--grpc-port", 0, "-tp", 2, *flags, *more)
    with LLM(folder, **SIZES) as alone:
        expected = solo(alone, temperature=0).outputs[0].token_ids
    cluster.hosts[0].wait_for("Ready: gRPC")
    client = Client(re.search(r"Ready: gRPC on (\S+)", cluster.hosts[0].log)[1])
    cluster.enter_context(client.channel)
    assert answer(client.generate(temperature=0)) == expected
    streams = [client.generate(n=50, max_tokens=128 - len(PROMPT)) for _ in range(2)]
    assert next(streams[0]).HasField("chunk")
    return streams


def errors(streams):
    for stream in streams:
        with pytest.raises(grpc.RpcError) as caught:
            list(stream)
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        yield caught.value.details()


def test_a_dense_model_gives_one_hosts_tokens_and_killing_the_follower_ends_every_request(cluster, tmp_path):
    streams = serving(cluster, tiny.write_model(tmp_path / "model", DENSE))
    cluster.hosts[1].process.kill()
    running, _ = errors(streams)
    assert "the engine has stopped" in running
    assert cluster.statuses() == [1, -signal.SIGKILL]


def test_a_mixture_gives_one_hosts_tokens_and_killing_the_leader_ends_every_request(cluster, tmp_path):
    streams = serving(cluster, cases.write_tiny(tmp_path / "model", "granitemoe"))
    cluster.hosts[0].process.kill()
    assert len(list(errors(streams))) == 2
    assert 0 not in cluster.statuses()


def test_a_script_runs_only_on_the_first_host_and_its_end_ends_both_cleanly(cluster, tmp_path):
    folder = str(tiny.write_model(tmp_path / "model", DENSE))
    settings = SIZES | {"model": folder, "quantization": "int8", "max_model_len": None}
    params = {"seed": 3, "max_tokens": 12, "allowed_token_ids": [*range(50, 90)], "logit_bias": {60: 2.0}}
    for rank in range(2):
        per_host = {"nnodes": 2, "node_rank": rank, "master_port": cluster.port, "tensor_parallel_size": 2}
        per_host["speculative_config"] = {"model": folder, "num_speculative_tokens": 2}
        cluster.start(ON_LOOPBACK + SCRIPT, settings | per_host, params)
    with LLM(**settings) as alone:
        (expected,) = complete(alone, [alone.get_tokenizer().encode("ababababab")], SamplingParams(**params))
    first, second = cluster.hosts
    assert cluster.statuses() == [0, 0], first.log + second.log
    assert json.loads(first.output) == {
        "pool": [112, 112],
        "answers": [expected.outputs[0].token_ids] * 2,
        "refusals": ["weights()", "update_weights", "sleep at level 2", "save"],
    }
    assert second.output == ""
    assert re.findall(r"Compiled \w+", first.log) == re.findall(r"Compiled \w+", second.log) != []
    assert "Traceback" not in first.log + second.log


IMAGES = """
import ast, sys
from jax_engine import LLM
from tests.vision_answers import assert_golden_answers

assert_golden_answers(LLM(**ast.literal_eval(sys.argv[1])), "idefics3")
"""


def test_the_first_host_encodes_images_for_both(cluster, tmp_path):
    settings = SETTINGS | {"model": str(vision.write_model(tmp_path / "model", "idefics3")), "tensor_parallel_size": 2}
    for rank in range(2):
        cluster.start(ON_LOOPBACK + IMAGES, settings | {"nnodes": 2, "node_rank": rank, "master_port": cluster.port})
    assert cluster.statuses() == [0, 0], "".join(host.log for host in cluster.hosts)
