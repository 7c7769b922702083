"""`LLM.save`: the same bits come back, a failed or killed save loses nothing, and the user's files stay."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import weakref
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest

from jax_engine import LLM, SamplingParams
from jax_engine.kernels.choose import choose_backend
from jax_engine.kernels.quantized import dequantize
from jax_engine.model.decoder import Decoder
from jax_engine.model.families import read_architecture
from jax_engine.weights.folder import ModelFolder
from jax_engine.weights.loading import load
from jax_engine.weights.modules import modules_of
from jax_engine.weights.placement.mesh import make_mesh
from jax_engine.weights.quantization.quantize import Quantizer
from jax_engine.weights.sources import orbax, saved
from jax_engine.weights.sources.choose import open_weights
from tests import tiny
from tests.answers import answer

FIXTURES = Path(__file__).parents[1] / "checkpoints"
PUBLISHED = Path(__file__).parents[1] / "oracle" / "quantized"
SETTINGS = {"kernel_backend": "cpu", "max_model_len": 512, "max_num_seqs": 16}  # as tiny_llm's, which has compiled them
PARAMS = SamplingParams(seed=1, max_tokens=8, logprobs=3, prompt_logprobs=1)


def reply(llm):
    return answer(llm.chat([{"role": "user", "content": "Hello"}], PARAMS, use_tqdm=False)[0])


def read(path, dtype="bfloat16", quantization=None):
    """The canonical decoder in any kind of folder, on the host."""
    folder = ModelFolder.open(str(path))
    model = Decoder(read_architecture(folder.read_json("config.json")), np.dtype(dtype))
    source = open_weights(folder, model, quantization, dummy=False)
    backend = choose_backend("cpu", jax.devices()[0])
    quantizer = source.bits and Quantizer(source.bits, backend, make_mesh(model.architecture, 1))
    return load(model, source.checkpoint, lambda module: module, quantizer)


def bits(model):
    leaves, structure = jax.tree.flatten(model)
    return structure, [(leaf.dtype, leaf.shape, leaf.tobytes()) for leaf in leaves]


def names(path):
    return sorted(entry.name for entry in path.iterdir())


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(FIXTURES / "version-1" / "int4", tmp_path / "checkpoint")


def test_a_saved_model_gives_the_same_bits_and_can_be_saved_over_itself(tiny_llm, tiny_folder, tmp_path):
    path = tmp_path / "new" / "a b%20#é"
    tiny_llm.save(path)
    (path / "notes.txt").write_text("mine")
    with LLM(path, **SETTINGS) as loaded:
        assert reply(loaded) == reply(tiny_llm)
        loaded.save(path)
        loaded.save(path)  # The files that it was loaded from are gone by now.
    assert names(path) == ["jax-engine.json", "notes.txt", "save-3"]
    assert bits(read(path)) == bits(read(tiny_folder))


def test_a_quantised_model_keeps_its_bits_its_type_and_its_settings(tmp_path):
    source = tiny.write_model(tmp_path / "source", tiny.LLAMA | {"num_hidden_layers": 1})
    (source / "generation_config.json").write_text('{"temperature": 0.25}')
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    with LLM(source, quantization="int4", dtype="float32", **SETTINGS) as original:
        shutil.rmtree(source)
        original.save(tmp_path / "saved")
        with LLM(tmp_path / "saved", **SETTINGS) as loaded:
            assert reply(loaded) == reply(original)
            assert (loaded.config.quantization, loaded.config.dtype) == ("int4", "float32")
            assert loaded.get_default_sampling_params().temperature == 0.25
            assert loaded.get_tokenizer().chat_template == "{{ messages[0].content }}!"


def test_a_checkpoint_opens_on_another_mesh_and_is_the_same_from_it(checkpoint):
    expected = bits(read(checkpoint, "float32"))
    with LLM(checkpoint, kernel_backend="xla", tensor_parallel_size=2) as llm:
        llm.save(checkpoint)
    assert bits(read(checkpoint, "float32")) == expected


def test_an_update_is_quantised_as_the_checkpoint_was_though_the_recipe_has_changed(checkpoint):
    with LLM(checkpoint, **SETTINGS) as llm:
        old = llm.weights()["layers"][0]["attention"]["query_key_value"]["weights"][0].get_value()
        floats = np.random.default_rng(0).normal(size=old.shape).astype("f")
        llm.update_weights({"layers.0.attention.query_key_value.weights.0": floats})
        new = llm.weights()["layers"][0]["attention"]["query_key_value"]["weights"][0].get_value()
        with pytest.raises(ValueError, match="order that is out of range"):
            llm.update_weights({"layers.0.attention.query_key_value.weights.0": replace(new, order=new.order + 1)})
    assert new.bits == old.bits == 4
    np.testing.assert_array_equal(new.order, old.order)
    np.testing.assert_allclose(dequantize(new), floats, atol=0.5)


@pytest.mark.parametrize("name", ["awq", "compressed_mixed", "gptq_v2_mixed", "gptq_4bit_asymmetric_qwen3_moe"])
def test_every_published_quantisation_is_stored_as_it_is(checkpoint, name):
    model = read(PUBLISHED / name)
    shutil.rmtree(checkpoint / "save-1" / "weights")
    shutil.copy(PUBLISHED / name / "config.json", checkpoint / "save-1")
    saved.write_weights(checkpoint / "save-1", modules_of(model).items(), name)
    assert bits(read(checkpoint)) == bits(model)


def test_saved_floats_can_be_quantised_as_they_load(tiny_llm, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(saved, "_PART_BYTES", 100_000)
    tiny_llm.save(tmp_path / "saved")
    assert len(names(tmp_path / "saved" / "save-1" / "weights")) > 2
    rounded = {name: t.astype("bfloat16") if t.ndim == 2 else t for name, t in tiny.llama_tensors().items()}
    source = tiny.write_model(tmp_path / "source", tensors=rounded)
    assert bits(read(tmp_path / "saved", quantization="int4")) == bits(read(source, quantization="int4"))


def test_a_save_holds_only_a_part_of_the_weights_at_once(tiny_llm, tmp_path, monkeypatch):
    written, most_alive = [], []

    def write(_, arrays):
        written.extend(map(weakref.ref, arrays.values()))
        most_alive.append(sum(array().nbytes for array in written if array() is not None))

    monkeypatch.setattr(saved, "_PART_BYTES", 1)
    monkeypatch.setattr(saved, "write_part", write)
    tiny_llm.save(tmp_path)
    assert max(most_alive) == tiny.VOCAB * tiny.LLAMA["hidden_size"] * 2  # the embedding


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("version-*/*")), ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_a_checkpoint_from_an_earlier_release_gives_its_logprobs(path):
    expected = json.loads((path / "expected.json").read_text())
    tokens = np.array(expected["tokens"])
    logprobs = np.asarray(jax.jit(lambda model: jax.nn.log_softmax(model(tokens)))(read(path, "float32")))
    np.testing.assert_allclose(logprobs[range(len(tokens) - 1), tokens[1:]], expected["logprobs"], atol=1e-3)


def test_orbax_itself_restores_the_arrays(tmp_path, monkeypatch):
    import orbax.checkpoint as checkpoint

    monkeypatch.setattr(orbax, "_CHUNK_BYTES", 1000)
    arrays = {
        "layers.0.mlp.up.weights.0": tiny.random_tensor("up", (3, 37, 24)).astype("bfloat16"),
        "embedding.weights.0.codes": np.arange(101 * 32, dtype=np.uint8).reshape(101, 32),
        "final_norm.biases.0": np.zeros(24, np.float32),
    }
    orbax.write_part(tmp_path / "0", arrays)
    assert bits(checkpoint.PyTreeCheckpointer().restore(tmp_path / "0")) == bits(arrays)


SAVE_FOR_EVER = """
import sys
from jax_engine import LLM
llm = LLM(sys.argv[1], kernel_backend="xla")
while True:
    llm.save(sys.argv[2])
"""


@contextmanager
def frozen(process):
    """The files are then as a kill would leave them, and one process serves for many kills."""
    process.suspend()
    while process.status() != psutil.STATUS_STOPPED:
        time.sleep(0.001)
    yield
    if process.poll() is None:
        process.resume()


def test_a_killed_save_leaves_the_earlier_checkpoint_whole(tiny_llm, checkpoint):
    source = FIXTURES / "version-1" / "bfloat16"
    earlier = bits(read(checkpoint))
    later = bits(read(source))
    random = np.random.default_rng(0)

    def is_under_way(number):
        assert process.poll() is None
        return any(checkpoint.glob(f"save-{number}/weights/*")) and last() == number - 1

    def last():
        return json.loads((checkpoint / "jax-engine.json").read_text())["save"]

    process = psutil.Popen([sys.executable, "-c", SAVE_FOR_EVER, source, checkpoint])
    try:
        seen = set()
        while last() == 1 and not (checkpoint / "save-2").exists():
            assert process.poll() is None
            time.sleep(0.002)
        while len(seen) < 4:
            with frozen(process):
                assert bits(read(checkpoint)) == (earlier if last() == 1 else later)
                seen.add(last())
            time.sleep(random.uniform(0, 0.04))
        while process.poll() is None:
            with frozen(process):
                if is_under_way(last() + 1):
                    with pytest.raises(ValueError, match="another save is writing"):
                        tiny_llm.save(checkpoint)
                    process.kill()
                    assert process.wait() == -signal.SIGKILL
            time.sleep(0.005)
    finally:
        if process.poll() is None:
            process.kill()
    assert bits(read(checkpoint)) == later
    assert len(list(checkpoint.glob("save-*"))) == 2
    tiny_llm.save(checkpoint)
    assert names(checkpoint) == ["expected.json", "jax-engine.json", f"save-{last()}"]


def test_a_save_that_fails_leaves_the_earlier_checkpoint_and_the_engine_as_they_were(tiny_llm, checkpoint, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    before = contents(checkpoint)
    expected = reply(tiny_llm)
    monkeypatch.setattr(saved, "write_part", full)
    for path in (checkpoint, checkpoint.with_name("first")):
        with pytest.raises(OSError, match="No space"):
            tiny_llm.save(path)
    assert contents(checkpoint) == before and reply(tiny_llm) == expected
    with pytest.raises(ValueError, match="first save to it has not finished"):
        LLM(path)
    monkeypatch.undo()
    tiny_llm.save(path)
    assert names(path) == ["jax-engine.json", "save-1"]


@pytest.mark.parametrize("copy", ["save-0", "save-2", "save-3"])
def test_a_copy_of_a_save_stays(tiny_llm, tiny_folder, checkpoint, copy):
    shutil.copytree(checkpoint / "save-1", checkpoint / copy)
    shutil.copy(checkpoint / "jax-engine.json", checkpoint / copy)
    before = contents(checkpoint / copy)
    for _ in range(3):
        tiny_llm.save(checkpoint)
    assert contents(checkpoint / copy) == before and len(list(checkpoint.glob("save-*"))) == 2
    assert bits(read(checkpoint)) == bits(read(tiny_folder))


def test_a_save_that_the_user_put_back_stays(tiny_llm, checkpoint, tmp_path):
    shutil.copytree(checkpoint / "save-1", tmp_path / "copy")
    tiny_llm.save(checkpoint)
    before = contents((tmp_path / "copy").rename(checkpoint / "save-1"))
    tiny_llm.save(checkpoint)
    assert contents(checkpoint / "save-1") == before


def test_what_the_user_added_to_a_save_or_edited_in_it_stays(tiny_llm, tmp_path):
    tiny_llm.save(tmp_path)
    added = ["notes.txt", "chat_template.jinja", "logs/run.log", "weights/notes", "weights/0/notes", "weights/0/d/mine"]
    users_files = {tmp_path / "save-1" / name: b"mine" for name in [*added, "tokenizer_config.json"]}
    for file, content in users_files.items():
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(content)
    tiny_llm.save(tmp_path)
    tiny_llm.save(tmp_path)
    assert contents(tmp_path / "save-1") == users_files


@pytest.mark.parametrize("linked", ["save-1", "save-1/weights", "save-1/config.json"])
def test_a_link_is_neither_followed_nor_removed(tiny_llm, checkpoint, tmp_path, linked):
    (tmp_path / "disk").mkdir()
    (checkpoint / linked).symlink_to((checkpoint / linked).rename(tmp_path / "disk" / "moved"))
    before = contents(tmp_path / "disk")
    tiny_llm.save(checkpoint)
    assert contents(tmp_path / "disk") == before and (checkpoint / linked).is_symlink()


def test_a_checkpoint_that_was_saved_inside_another_stays(tiny_llm, checkpoint):
    tiny_llm.save(checkpoint / "save-2")
    tiny_llm.save(checkpoint / "save-2")
    before = contents(checkpoint / "save-2")
    tiny_llm.save(checkpoint)
    assert contents(checkpoint / "save-2") == before


def test_the_next_save_clears_up_after_a_kill_between_any_two_changes(tiny_llm, checkpoint, tmp_path, monkeypatch):
    states = []

    def copying_first(change):
        def copy_and_change(*arguments, **options):
            states.append(shutil.copytree(checkpoint, tmp_path / str(len(states))))
            return change(*arguments, **options)

        return copy_and_change

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        tiny_llm.save(checkpoint)
    assert len(states) > 10
    for state in states:
        ModelFolder.open(str(state))
        tiny_llm.save(state)
        assert len(list(state.glob("save-*"))) == 1


def test_a_file_in_a_subfolder_is_saved_and_removed_with_its_save(tiny_llm, tmp_path, monkeypatch):
    name = "additional_chat_templates/tool_use.jinja"
    monkeypatch.setitem(tiny_llm._instance.files, name, b"{{ tools }}")
    tiny_llm.save(tmp_path)
    tiny_llm.save(tmp_path)
    assert names(tmp_path) == ["jax-engine.json", "save-2"]
    assert (tmp_path / "save-2" / name).read_text() == "{{ tools }}"


@pytest.mark.parametrize("name", ["../saved", "~/saved", "../work/../saved", "link/../saved"])
def test_a_path_may_be_relative_or_in_the_home(tiny_llm, tiny_folder, tmp_path, monkeypatch, name):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "link").symlink_to(tmp_path / "work")
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path))
    tiny_llm.save(name)
    assert names(tmp_path) == ["saved", "work"]
    assert bits(read(name)) == bits(read(tiny_folder))


TRAINER = """
import sys
import jax
from jax._src.distributed import global_state
from jax_engine import LLM
address, rank, source, target = sys.argv[1:]
where = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
jax.distributed.initialize(address, 2, int(rank), **where)
jax.devices()
if rank == "1":
    with LLM(source, kernel_backend="xla") as llm:
        llm.save(target)
global_state.client.wait_at_barrier("saved", 60_000)
"""


def test_one_process_of_a_trainer_saves_alone(tmp_path):
    source = FIXTURES / "version-1" / "bfloat16"
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    variables = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    commands = [[sys.executable, "-c", TRAINER, address, rank, source, tmp_path] for rank in "01"]
    processes = [subprocess.Popen(command, env=variables) for command in commands]
    try:
        assert [process.wait(90) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert bits(read(tmp_path)) == bits(read(source))


def test_a_path_that_holds_something_else_is_refused_and_untouched(tiny_llm, tiny_folder, checkpoint):
    before = contents(tiny_folder), contents(checkpoint)
    for path in (tiny_folder, tiny_folder / "config.json", checkpoint / "save-1", checkpoint.parent):
        with pytest.raises(ValueError, match="holds something other than a jax-engine checkpoint"):
            tiny_llm.save(path)
    for name in ("", "gs://bucket/model"):
        with pytest.raises(ValueError, match="local or mounted folder"):
            tiny_llm.save(name)
    assert (contents(tiny_folder), contents(checkpoint)) == before


def test_a_newer_format_is_neither_read_nor_saved_over(tiny_llm, checkpoint):
    (checkpoint / "jax-engine.json").write_text('{"format_version": 4}')
    before = contents(checkpoint)
    for attempt in (LLM, tiny_llm.save):
        with pytest.raises(ValueError, match="format version 4, and this jax-engine knows versions up to 3; upgrade"):
            attempt(checkpoint)
    assert contents(checkpoint) == before


def edited(name, old, new):
    def edit(folder):
        text = (folder / name).read_text()
        assert old in text
        (folder / name).write_text(text.replace(old, new, 1))

    return edit


def values_file(folder):
    return max((folder / "weights").rglob("d/*"), key=lambda file: file.stat().st_size)


def flip_a_bit(folder):
    content = bytearray(values_file(folder).read_bytes())
    content[len(content) // 2] ^= 1
    values_file(folder).write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_bit, "damaged or incomplete: .* fails its checksum"),
        (lambda folder: values_file(folder).write_bytes(b"short"), "damaged or incomplete: a file under weights/"),
        (lambda folder: values_file(folder).unlink(), "damaged or incomplete: a file under weights/"),
        (lambda folder: shutil.rmtree(folder / "weights"), "damaged or incomplete: a file under weights/"),
        (lambda folder: (folder / "tokenizer_config.json").unlink(), "incomplete: it has no save-1/tokenizer_config"),
        (lambda folder: (folder / "weights.json").unlink(), "has no weights.json"),
        (shutil.rmtree, "incomplete: it has no save-1/config.json"),
        (edited("weights.json", '"parts"', '"pieces"'), "weights.json is malformed"),
        (edited("weights.json", '"bits": 4', '"bits": 7'), "cannot have 7 bits"),
        (edited("weights.json", '"bits": 4', '"bits": 8'), "has shape"),
        (edited("config.json", '"hidden_size": 24', '"hidden_size": 30'), "24 inputs, but config.json gives 30"),
        (edited("config.json", '"num_hidden_layers": 1', '"num_hidden_layers": 2'), "lacks 'layers.1"),
        (edited("../jax-engine.json", '"save": 1', '"save": "../1"'), "save in .* must be a positive integer"),
    ],
)
def test_a_damaged_checkpoint_is_refused_with_the_cause(checkpoint, damage, message):
    damage(checkpoint / "save-1")
    with pytest.raises(ValueError, match=message):
        read(checkpoint)


def test_an_order_that_would_index_past_the_inputs_is_refused(checkpoint):
    model = read(checkpoint)
    model.embedding.weights[0].get_value().order[0] = 24
    shutil.rmtree(checkpoint / "save-1" / "weights")
    saved.write_weights(checkpoint / "save-1", modules_of(model).items(), "int4")
    with pytest.raises(ValueError, match="not within its 24 inputs"):
        read(checkpoint)


@pytest.mark.parametrize(
    ("inner", "settings", "message"),
    [
        ("", {"quantization": "int8"}, "'int8', but this checkpoint is already quantised with int4"),
        ("", {"load_format": "dummy"}, "already quantised with int4"),
        ("save-1", {}, "only a part of a saved checkpoint"),
    ],
)
def test_opening_a_checkpoint_in_the_wrong_way_is_refused(checkpoint, inner, settings, message):
    with pytest.raises(ValueError, match=message):
        LLM(checkpoint / inner, **settings)
