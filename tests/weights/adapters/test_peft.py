"""Reading PEFT folders: the logprobs that PEFT gives, or a refusal that names the cause."""

import json
import re

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jax_engine.api.forward import Forward
from jax_engine.core.config import EngineConfig
from jax_engine.weights.adapters import patterns
from jax_engine.weights.adapters.canonical import loaded
from jax_engine.weights.adapters.peft import CONFIG, WEIGHTS, find_peft, read_peft, write_peft
from tests.oracle import cases
from tests.oracle.adapter_cases import ADAPTERS
from tests.weights.adapters.support import adapter_tensors, peft_logprobs, unfilled_base, write_adapter
from tests.weights.stand_in_hub import NAME, serving

LLAMA = unfilled_base()
QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{QUERIES}.lora_A.weight", f"{QUERIES}.lora_B.weight"


def digest(folder):
    return loaded(read_peft(folder, LLAMA.architecture), LLAMA).digest


@pytest.mark.parametrize("case", ADAPTERS)
@pytest.mark.usefixtures("quick_compilation")
def test_forward_gives_pefts_logprobs(case, tmp_path):
    unfilled = unfilled_base(case)
    adapter = read_peft(write_adapter(tmp_path, case), unfilled.architecture)
    tokens = np.array(cases.TOKENS)

    @jax.jit
    def logprobs(weights, adapter):
        logits, _ = Forward(unfilled.architecture)(weights, tokens, adapter=adapter)
        return jax.nn.log_softmax(logits)[np.arange(len(tokens) - 1), tokens[1:]]

    np.testing.assert_allclose(logprobs(cases.tensors(ADAPTERS[case][0]), adapter), peft_logprobs(case), atol=5e-4)


@pytest.mark.parametrize("case", ADAPTERS)
def test_an_adapter_is_written_as_peft_wrote_it(case, tmp_path):
    unfilled = unfilled_base(case)
    source = write_adapter(tmp_path / "source", case)
    write_peft(tmp_path, read_peft(source, unfilled.architecture), unfilled.architecture)
    of_text = {name: tensor for name, tensor in adapter_tensors(case).items() if not re.search("vision|visual", name)}
    np.testing.assert_equal(load_file(tmp_path / WEIGHTS), of_text)
    assert json.loads((tmp_path / CONFIG).read_text()) == json.loads((source / CONFIG).read_text())


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("bias", "lora_only"),
        ("lora_bias", True),
        ("trainable_token_indices", [0]),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("alora_invocation_tokens", [0]),
        *[("init_lora_weights", name) for name in ("pissa", "pissa_niter_4", "olora", "corda", "loftq", "lora_ga")],
        ("use_qalora", True),
        ("arrow_config", {}),
        ("a_later_option", 1),
        ("peft_type", "IA3"),
        ("r", 0),
        ("r", "4"),
        ("r", 10**9),
        ("lora_alpha", float("nan")),
        ("use_rslora", "false"),
        ("rank_pattern", ["q_proj"]),
        ("rank_pattern", {"q_proj": -1}),
        ("alpha_pattern", {"(": 1}),
        ("alpha_pattern", {"((q{999}){999}){999}": 1}),
        ("target_modules", [3]),
        ("layers_to_transform", ["0"]),
    ],
)
def test_a_field_that_is_not_honoured_is_refused_by_name(field, value, tmp_path):
    with pytest.raises(ValueError, match=rf"{CONFIG}, .*\b{field}\b|made for 'tiny': .*{field}"):
        read_peft(write_adapter(tmp_path, **{field: value}), LLAMA.architecture)


def test_fields_without_an_effect_and_narrow_floats_give_the_same_adapter(tmp_path):
    narrow = {name: tensor.astype("bfloat16") for name, tensor in adapter_tensors().items()}
    wide = {name: tensor.astype(np.float32) for name, tensor in narrow.items()}
    changes = {"lora_dropout": 0.1, "init_lora_weights": "gaussian", "a_later_option": None, "merge_weights": True}
    expected = digest(write_adapter(tmp_path / "plain", tensors=wide))
    assert digest(write_adapter(tmp_path / "changed", tensors=narrow, **changes)) == expected
    assert digest(write_adapter(tmp_path / "scaled", tensors=wide, lora_alpha=9)) != expected


def test_a_pattern_that_would_never_end_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.05)
    with pytest.raises(ValueError, match="alpha_pattern takes more than"):
        read_peft(write_adapter(tmp_path, alpha_pattern={r"(.|..|.*)*(.*)\3\4(?<=!)": 1}), LLAMA.architecture)


def pair(module, inputs=72, outputs=72):
    stem = f"base_model.model.{module}"
    return {f"{stem}.lora_A.weight": np.ones((4, inputs)), f"{stem}.lora_B.weight": np.ones((outputs, 4))}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model.model.model.embed_tokens.lora_embedding_A": np.ones((4, 301))}, "lora_embedding_A' is not supp"),
        ({"base_model.model.lm_head.weight": np.ones((301, 72))}, "lm_head.weight' is not supported"),
        ({f"{QUERIES}.lora_magnitude_vector": np.ones(120)}, "lora_magnitude_vector' is not supported"),
        (pair("lm_head", outputs=301), "adapting 'lm_head' is not supported"),
        (pair("model.layers.2.self_attn.q_proj"), "made for 'tiny': the model has no module 'model.layers.2"),
        (pair("layers.0.self_attn.q_proj", outputs=120), "under another name too"),
        ({B: None}, "lacks the tensor .*q_proj.lora_B"),
        ({A: np.ones((4, 64))}, r"has shape \(4, 64\), but this model and a rank of 4 call for \(4, 72\)"),
        ({A: np.ones((4, 72), np.int8)}, "lora_A.weight' is I8"),
        ({A: np.full((4, 72), np.nan)}, "layers.0.attention.query_key_value are not all finite"),
        ({A: np.full((4, 72), 1e300)}, "not all finite"),
        (dict.fromkeys(adapter_tensors()), "has no tensor"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(changes, message, tmp_path):
    tensors = {name: tensor for name, tensor in (adapter_tensors() | changes).items() if tensor is not None}
    with pytest.raises(ValueError, match=message):
        digest(write_adapter(tmp_path, tensors=tensors))


@pytest.mark.parametrize(
    "changes", [{"target_modules": ["k_proj"]}, {"exclude_modules": ".*q_proj"}, {"layers_to_transform": 1}]
)
def test_tensors_that_peft_would_drop_are_refused(changes, tmp_path):
    with pytest.raises(ValueError, match="does not list among its targets"):
        read_peft(write_adapter(tmp_path, **changes), LLAMA.architecture)


def test_a_vision_towers_tensors_are_left_out(tmp_path):
    tensors = adapter_tensors("gemma3") | pair("model.vision_tower.encoder.layers.9.self_attn.q_proj")
    adapter = read_peft(write_adapter(tmp_path, "gemma3", tensors=tensors), unfilled_base("gemma3").architecture)
    assert len(adapter.factors) == sum(".language_model." in name for name in tensors) // 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / CONFIG).unlink(), "has no adapter_config.json"),
        (lambda folder: (folder / CONFIG).write_text("{"), "adapter_config.json is not valid JSON"),
        (lambda folder: (folder / CONFIG).write_text("[" * 100_000), "adapter_config.json is not valid JSON"),
        (lambda folder: (folder / CONFIG).write_bytes(bytes(2**25 + 1)), "the limit is 33554432"),
        (lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"), "adapter_model.bin is a pickle"),
        (lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9]), "damaged or incomplete"),
        (lambda folder: (folder / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS"),
    ],
)
def test_a_broken_folder_is_refused_with_the_cause(damage, message, tmp_path):
    damage(write_adapter(tmp_path))
    with pytest.raises(ValueError, match=message):
        read_peft(tmp_path, LLAMA.architecture)


def test_a_path_that_is_no_folder_is_refused(tmp_path):
    config = EngineConfig(model="tiny")
    for path, message in [(write_adapter(tmp_path) / WEIGHTS, "is a file"), (tmp_path / "no", "does not exist")]:
        with pytest.raises(ValueError, match=message):
            find_peft(str(path), config)


def test_a_hub_name_fetches_only_the_adapter_and_then_opens_offline(tmp_path, monkeypatch):
    folder = write_adapter(tmp_path / "adapter")
    files = {name: (folder / name).read_bytes() for name in (CONFIG, WEIGHTS)}
    config = EngineConfig(model="tiny")
    with serving(tmp_path / "cache", monkeypatch) as hub:
        hub.push({CONFIG: files[CONFIG], "adapter_model.bin": b"pickle"})
        with pytest.raises(ValueError, match=r"adapter_model\.bin is a pickle"):
            find_peft(NAME, config)
        hub.push(files | {"optimizer.pt": b"large"})
        assert digest(find_peft(NAME, config)) == digest(folder)
        assert not any(path.endswith((".bin", ".pt")) for path in hub.paths)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert digest(find_peft(NAME, config)) == digest(folder)
