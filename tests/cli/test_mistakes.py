"""Each mistake on the command line is reported in one line that names it."""

import shutil
import subprocess
import sys

import pytest

from jax_engine.cli.flags import engine_config
from jax_engine.cli.main import parse

MISTAKES = [
    ("", 2, "COMMAND"),
    ("talk", 2, "'talk'"),
    ("generate MODEL", 2, "prompt"),
    ("generate MODEL why not", 2, "needs quotes"),
    ("generate MODEL hi --max-tokens many", 2, "--max-tokens"),
    ("generate MODEL hi --temprature 1", 2, "nearest flag is --temperature"),
    ("generate MODEL hi --dtype int8", 1, "bfloat16"),
    ("generate MODEL hi --max_model_len 5000", 1, "max_model_len 5000"),
    ("generate MODEL hi --max-num-batched-tokens 32 --temperature nan", 1, "temperature"),
    ("generate MODEL hi --quantization awq", 1, "quantization"),
    ("generate /no/such/folder hi", 1, "/no/such/folder"),
    ("chat MODEL --api-key secret", 1, "for a server"),
    ("chat --url nowhere", 1, "http://"),
    ("chat --url nowhere --max-model-len 64", 1, "--max-model-len is for a local model"),
    ("bench serve --base-url nowhere --request-rate 0", 1, "--request-rate"),
    ("bench serve --base-url nowhere --request-rate nan", 1, "--request-rate"),
    ("bench serve --base-url nowhere --max-concurrency 0", 1, "--max-concurrency"),
    ("bench serve --base-url nowhere --input-len 1000000000", 1, "--input-len"),
    ("bench serve --base-url nowhere --dataset-name custom", 1, "--dataset-path"),
    ("bench serve --base-url nowhere --dataset-path /no/such/file", 1, "/no/such/file"),
    ("bench serve --base-url nowhere --metric-percentiles 101", 2, "--metric-percentiles"),
    ("bench MODEL --batch-size 1 0", 1, "--batch-size"),
    ("bench MODEL --batch-size 100000", 1, "--batch-size"),
    ("bench MODEL --max-model-len 64", 1, "needs max_model_len 193"),
    ("serve MODEL --grpc-prot 0", 2, "nearest flag is --grpc-port"),
    ("serve MODEL --grpc-port 70000", 1, "--grpc-port"),
    ("serve MODEL --shutdown-timeout nan", 1, "--shutdown-timeout"),
    ("serve MODEL --prefix-cache-scope all", 1, "salt, key"),
    ("serve MODEL --enable-dbo", 1, "--enable-dbo"),
]


def error_line(result, status=1):
    """The progress bar erases itself with carriage returns, so only what follows the last one is seen."""
    (line,) = result[2].rpartition("\r")[2].splitlines()
    assert result[:2] == (status, "")
    assert line.startswith("jax-engine: error: ")
    return line


@pytest.mark.parametrize(("words", "status", "named"), MISTAKES)
def test_wrong_argument_is_named(words, status, named, command, tiny_folder):
    assert named in error_line(command(*(tiny_folder if word == "MODEL" else word for word in words.split())), status)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:99])])
def test_missing_or_damaged_file_is_named(file, harm, command, tiny_folder, tmp_path):
    harm(shutil.copytree(tiny_folder, tmp_path / "model") / file)
    assert file in error_line(command("generate", tmp_path / "model", "hi"))


def test_empty_prompt_is_reported_before_the_model_is_opened(command):
    assert "the prompt is empty" in error_line(command("generate", "/no/such/folder", ""))


@pytest.mark.parametrize("words", [["--hub-key", "hunter2"], ["--hub-key=hunter2"], ["--hub-key=hunter2 x"]])
def test_unknown_flag_is_named_without_its_value(words, command, tiny_folder):
    line = error_line(command("serve", tiny_folder, *words), 2)
    assert "--hub-key" in line
    assert "hunter2" not in line


def test_a_key_that_no_header_could_carry_is_refused_and_not_shown(command, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "hunter2 ")
    line = error_line(command("serve", "/no/such/folder"))
    assert "api_key" in line and "hunter2" not in line


def test_vllms_spellings_and_harmless_flags_are_accepted():
    words = "serve name --grpc --max_model_len=64 -tp 2 --no_enable_prefix_caching --enforce-eager --swap-space 0"
    config = engine_config(parse(words.split()))
    assert (config.max_model_len, config.tensor_parallel_size, config.enable_prefix_caching) == (64, 2, False)


def test_underscores_in_text_are_kept():
    arguments = parse(["generate", "--stop=--a_b", "--", "my_model", "--c_d"])
    assert (arguments.stop, arguments.model, arguments.prompt) == (["--a_b"], "my_model", "--c_d")


@pytest.mark.parametrize("bug", [lambda _: 1 / 0, lambda _: {}["x"]])
def test_a_bug_is_not_reported_as_a_mistake(bug, command, monkeypatch):
    monkeypatch.setattr("jax_engine.cli.convert.run", bug)
    status, _, errors = command("convert", "model", "path")
    assert status == 1 and "Traceback" in errors and "internal error" in errors


WITHOUT_POSIX = """
import sys
sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "readline"]))
from jax_engine.cli.main import run
print(*(run(words.split()) for words in ["convert model path", "batch model -i in -o out", "serve model"]))
run(["--help"])
"""


def test_windows_gets_the_help_and_a_refusal_of_what_it_cannot_run():
    ran = subprocess.run([sys.executable, "-c", WITHOUT_POSIX], capture_output=True, text=True, check=True)
    assert ran.stdout.startswith("1 1 1\nusage: jax-engine")
    assert ran.stderr.count("is not supported on Windows") == 3
