"""vLLM's command lines and config files start as they stand, or are refused with every obstacle named."""

import shlex

import pytest

from jax_engine.cli.flags import engine_config
from jax_engine.cli.main import parse
from jax_engine.cli.serve import server_config
from jax_engine.core.config import EngineConfig
from jax_engine.core.vllm_settings import VLLM_SETTINGS
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.vllm_settings import VLLM_SERVER_SETTINGS

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in ("VLLM_API_KEY", "VLLM_LOGGING_LEVEL", "JAX_ENGINE_KV_SECRET", "JAX_ENGINE_ADMIN_KEY"):
        monkeypatch.delenv(name, raising=False)


def settings(line):
    """The settings that a line of `serve` moves from their defaults."""
    arguments = parse(["serve", *shlex.split(line)])
    given = vars(engine_config(arguments)) | vars(server_config(arguments))
    defaults = vars(EngineConfig("m")) | vars(ServerConfig())
    return {name: value for name, value in given.items() if value != defaults[name] and "compilation" not in name}


@pytest.fixture
def refusal(capsys):
    def refusal(line):
        with pytest.raises(SystemExit) as exit:
            parse(["serve", *shlex.split(line)])
        (message,) = capsys.readouterr().err.splitlines()
        assert exit.value.code in (1, 2)
        return message

    return refusal


@pytest.fixture
def config_file(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "config.yaml").write_text(text, encoding)
        return f"--config {tmp_path / 'config.yaml'}"

    return write


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m --max-model-len 8k", {"max_model_len": 8000}),
        ("m --max_model_len=8K", {"max_model_len": 8192}),
        (
            "m --max-model-len 25.6k --max-num-batched-tokens 1K",
            {"max_model_len": 25600, "max_num_batched_tokens": 1024},
        ),
        ("m --max-model-len -1", {}),
        ("m --max-model-len auto", {}),
        ("m --kv-cache-memory=2G", {"kv_cache_memory_bytes": 2**31}),
        ("m --tensor-parallel 2 -ep", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("-tp=2 --enforce-eager m -q awq_marlin", {"tensor_parallel_size": 2, "quantization": "awq"}),
        ("--port 1 --model other", {"model": "other", "port": 1}),
        ("--served-model-name a b --model=m", {"served_model_name": ("a", "b")}),
        ("m --quantization None --reasoning-parser none --block-size 1 --load-format runai_streamer", {}),
        (
            "m --no_enable_prefix_caching --no-enable-lora --async-scheduling=false",
            {"enable_prefix_caching": False, "async_scheduling": False},
        ),
        ("m --speculative_config.method ngram -sc.num_speculative_tokens=3", {"speculative_config": NGRAM}),
        ("m --spec-method ngram --spec-tokens 3", {"speculative_config": NGRAM}),
        ("""m -sc '{"method": "ngram"}' -sc.num_speculative_tokens 3""", {"speculative_config": NGRAM}),
        ("m --hf-overrides.a.b_c 2k --hf-overrides.a.d+ x,y", {"hf_overrides": {"a": {"b_c": 2000, "d": ["x", "y"]}}}),
        ("""m --rope-scaling '{"factor": 2}'""", {"hf_overrides": {"rope_scaling": {"factor": 2}}}),
        ("m --default-chat-template-kwargs.think False", {"default_chat_template_kwargs": {"think": False}}),
        ("m --hf-token --root-path llm/", {"hf_token": True, "root_path": "/llm"}),
        ("m --grpc --port 50051", {"port": 50051, "grpc_port": 50051, "http": False}),
        ("m --grpc --port 9 --no-http", {"port": 9, "grpc_port": 9, "http": False}),
        ("m --no-http --port 9", {"port": 9, "grpc_port": 9, "http": False}),
        ("m --grpc --port 9 --grpc-port 10", {"port": 9, "grpc_port": 10}),
        ("m --kv-cache-dtype fp8_e4m3", {"kv_cache_dtype": "fp8"}),
        ("m -dp 1 -pp 1 --tokenizer-mode auto --kv-cache-dtype auto --chat-template-content-format string", {}),
        ("m --chat-template-content-format openai", {}),
        ("m -O3 -O 2 -cc.mode=3 --cudagraph-capture-sizes 1 2 --attention-backend X --swap-space 16", {}),
        (
            """m --language-model-only --limit-mm-per-prompt.video 0 --structured-outputs-config='{"backend": "x"}'""",
            {"language_model_only": True, "limit_mm_per_prompt": {"video": 0}},
        ),
    ],
)
def test_a_line_sets_what_it_sets_in_vllm(line, expected):
    assert settings(line) == expected


@pytest.mark.parametrize(
    ("flags", "expected", "named"),
    [
        ("--grpc --port 9", {"port": 9}, "--no-http"),
        ("--dtype half", {"dtype": "bfloat16"}, "bfloat16"),
        ("--speculative-config.method mtp --speculative-config.num_speculative_tokens 1", {}, "mtp"),
        ("""-sc '{"model": "a/Llama-EAGLE3", "draft_tensor_parallel_size": 1}'""", {}, "EAGLE3"),
    ],
)
def test_a_stand_in_is_warned_of_once(flags, expected, named, caplog):
    assert settings(f"m {flags}") == expected
    assert [named in record.getMessage() for record in caplog.records] == [True]


OBSTACLES = {
    "-dp 8": "--data-parallel-size (-dp) 8",
    "--omni": "--omni",
    "--usp 2": "--usp",
    "--kv-cache-dtype nvfp4": "--kv-cache-dtype 'nvfp4'",
    "--quantization=bitsandbytes": "--quantization 'bitsandbytes'",
    "--tool-call-parser step3p5": "--tool-call-parser 'step3p5'",
    "--load_format mistral": "--load-format 'mistral'",
    "--kv-transfer-config.kv_role hunter2": "--kv-transfer-config",
    "--lora-target-modules hunter2": "--lora-target-modules",
    "--max-num-seqs many": "--max-num-seqs",
    "--max-model-len 1.5K": "--max-model-len",
    "--hf-overrides {": "--hf-overrides",
    "--port.x 1": "--port",
    "--hf-token 'hunter2 x'": "--hf-token",
    "--structured-outputs-config.disable_any_whitespace true": "--structured-outputs-config",
}


def test_every_obstacle_is_named_at_once_and_nothing_else(refusal):
    message = refusal(f"m --enforce-eager {' '.join(OBSTACLES)} -tp 2")
    assert [named for named in OBSTACLES.values() if named not in message] == []
    assert f"{len(OBSTACLES)} problems" in message
    assert not [text for text in ("hunter2", "eager", "--tensor", "nearest") if text in message]


def test_the_admin_key_may_come_from_the_environment_and_adapters_in_both_of_vllms_forms(monkeypatch):
    monkeypatch.setenv("JAX_ENGINE_ADMIN_KEY", "k" * 16)
    line = """m --lora-modules a=/x '{"name": "b", "path": "/y=z"}' --admin-dir /"""
    assert settings(line) == {"admin_key": "k" * 16, "admin_dir": "/", "lora_modules": {"a": "/x", "b": "/y=z"}}


@pytest.mark.parametrize(
    "flags", ["--api-key -hunter2", "--api-key a -hunter2 b", "--kv-transfer-secret -hunter2", "--admin-key -hunter2"]
)
def test_a_secret_that_begins_with_a_dash_is_not_shown(flags, refusal):
    message = refusal(f"m {flags}")
    assert "must follow an = sign" in message and "hunter2" not in message
    assert settings("m --api-key a --api-key=-hunter2 -tp 2")["api_key"] == ("a", "-hunter2")


def test_python_names_every_obstacle_at_once():
    with pytest.raises(ValueError, match=r"3 problems.*enable_dbo.*gpus.*dtype 'int8'"):
        EngineConfig.from_settings({"model": "m", "enable_dbo": True, "gpus": 2, "dtype": "int8"})


@pytest.mark.parametrize(
    ("slip", "meant"),
    [("--prot", "--port"), ("--tp", "-tp"), ("-dtype", "--dtype"), ("--trust-remote-cdoe", "--trust-remote-code")],
)
def test_a_typing_slip_gets_a_suggestion(slip, meant, refusal):
    assert f"nearest flag is {meant})" in refusal(f"m {slip} 1")


@pytest.mark.parametrize(
    "flag",
    ["--disable-prefix-caching", "--ec-manager-config", "--enable-elpb", "--dp", "--cfg-parallel-size", "--max"],
)
def test_another_flag_gets_no_suggestion(flag, refusal):
    message = refusal(f"m {flag} x")
    assert flag in message and "nearest" not in message


def test_no_setting_is_both_ours_and_refused():
    tables = VLLM_SETTINGS | VLLM_SERVER_SETTINGS
    assert [
        name
        for name in (*EngineConfig.names(), *ServerConfig.names())
        if name in tables and tables[name].harmless is not None
    ] == []


FILE = """
model: from-file
max_model_len: 8k
served-model-name: [1.10, b]
api-key: 0123
enable-prefix-caching: false
no-async-scheduling: yes
enable-lora: false
quantization: null
tokenizer:
compilation-config: '{"mode": 3}'
allowed-methods: ["*"]
speculative-config:
  method: ngram
  num_speculative_tokens: 3
hf-overrides.tie_word_embeddings: no
"""
FROM_FILE = {
    "model": "from-file",
    "max_model_len": 8000,
    "served_model_name": ("1.10", "b"),
    "api_key": ("0123",),
    "enable_prefix_caching": False,
    "async_scheduling": False,
    "speculative_config": NGRAM,
    "hf_overrides": {"tie_word_embeddings": False},
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_sets_flags(encoding, config_file):
    assert settings(config_file(FILE, encoding)) == FROM_FILE


@pytest.mark.parametrize("model", ["other", "--model other"])
def test_the_command_line_overrides_the_file(model, config_file):
    line = f"--api-key x --async-scheduling {model} {config_file(FILE)} --max-model-len 9 -sc.num_speculative_tokens 2"
    expected = FROM_FILE | {"model": "other", "api_key": ("x",), "max_model_len": 9}
    del expected["async_scheduling"]
    assert settings(line) == expected | {"speculative_config": NGRAM | {"num_speculative_tokens": 2}}


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n"])
def test_an_empty_file_sets_nothing(text, config_file):
    assert settings(f"m {config_file(text)}") == {}


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("- hunter2", "name: value"),
        ("--api-key hunter2", "name: value"),
        ("port: 1\napi-key: *hunter2", "line 2"),
        ("api-key:", "--api-key"),
        ("api-key: []", "--api-key"),
        ("api-key: [hunter2, null]", "--api-key"),
        ("api-key: {hunter2}", "--api-key"),
        ("admin-key: [hunter2]", "--admin-key"),
        ("config: other.yaml", "another config file"),
        ("enforce-eager: maybe", "--enforce-eager"),
        ("port: [1, 2]", "--port"),
        ("omni: true\nkey: hunter2", "3 problems"),
    ],
)
def test_a_wrong_file_is_refused_without_quoting_it(text, named, config_file, refusal):
    message = refusal(f"m {config_file(text)} {'-pp 2' * ('omni' in text)}")
    assert named in message and "hunter2" not in message


def test_a_missing_file_or_model_is_named(refusal, config_file):
    assert "/no/such.yaml" in refusal("m --config=/no/such.yaml")
    assert "the model is missing" in refusal(config_file("port: 1"))


def test_the_other_commands_take_the_model_as_a_flag():
    assert parse(["batch", "-i", "in", "--model", "m", "-o", "out"]).model == "m"
    generate = parse(["generate", "hi", "--model", "m"])
    assert (generate.model, generate.prompt) == ("m", "hi")
    assert parse(["chat", "-q", "hi"]).quick == "hi"


def test_a_prompt_that_begins_like_a_flag_is_still_a_prompt():
    assert parse(["generate", "m", "-O2 or -O3?"]).prompt == "-O2 or -O3?"
