import json

import numpy as np
import pytest
from scipy.special import rel_entr

from jax_engine import LLM, SamplingParams
from tests import tiny
from tests.answers import complete

pytestmark = pytest.mark.usefixtures("quick_compilation")
TEXT = "The river rose through the night,\nand by morning the café was under water. " * 2
CONTEXT = 50


def distributions(folder, **settings):
    """Each window's probabilities by way of the sampler's logprobs, with the tokens that followed."""
    with LLM(folder, max_logprobs=tiny.VOCAB, **settings) as llm:
        ids = llm.get_tokenizer().encode(TEXT)
        windows = [ids[first : first + CONTEXT] for first in range(0, len(ids) - 1, CONTEXT - 1)]
        results = complete(llm, windows, SamplingParams(max_tokens=1, prompt_logprobs=tiny.VOCAB))
    rows = [logprobs for result in results for logprobs in result.prompt_logprobs[1:]]
    return np.exp([[logprobs[id].logprob for id in range(tiny.VOCAB)] for logprobs in rows]), ids[1:]


def test_the_figures_match_those_worked_out_from_logprobs(command, tiny_folder, tmp_path):
    (tmp_path / "text").write_text("\ufeff" + TEXT, encoding="utf-8", newline="\r\n")
    flags = ["--context", CONTEXT, "--max-num-batched-tokens", 40, "--quantization", "int4", "--compare", "--json"]
    status, output, _ = command("perplexity", tiny_folder, tmp_path / "text", *flags)
    (quantised, following) = distributions(tiny_folder, quantization="int4")
    (original, _) = distributions(tiny_folder)
    rows = np.arange(len(following))
    assert status == 0
    assert json.loads(output) == pytest.approx(
        {
            "tokens": len(following),
            "perplexity": np.exp(-np.log(quantised[rows, following]).mean()),
            "original_perplexity": np.exp(-np.log(original[rows, following]).mean()),
            "kl_divergence": rel_entr(original, quantised).sum(1).mean(),
            "top_token_agreement": (quantised.argmax(1) == original.argmax(1)).mean(),
        },
        rel=1e-3,
    )


def test_a_model_does_not_diverge_from_itself(command, tiny_folder, tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    flags = ["--context", 20, "--windows", 2, "--compare", tiny_folder]
    figures = dict(map(str.split, command("perplexity", tiny_folder, tmp_path / "text", *flags)[1].splitlines()))
    assert (figures["tokens"], figures["kl_divergence"], figures["top_token_agreement"]) == ("38", "0.00000", "100.00%")


def test_an_8_bit_cache_is_compared_with_the_plain_one(command, tiny_folder, tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    flags = ["--context", 20, "--windows", 2, "--kv-cache-dtype", "fp8", "--compare", "--json"]
    assert 0 < json.loads(command("perplexity", tiny_folder, tmp_path / "text", *flags)[1])["kl_divergence"] < 0.05


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "No such file"),
        (b"", [], "is empty"),
        (b"a", [], "too short"),
        ("text".encode("utf-16"), [], "not UTF-8"),
        (b"text", ["--compare"], "--compare needs"),
        (b"text", ["--context", 1], "--context"),
        (b"text", ["--context", 5000], "max_position_embeddings"),
    ],
)
def test_a_mistake_is_one_line(command, tiny_folder, tmp_path, content, flags, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    status, output, errors = command("perplexity", tiny_folder, tmp_path / "text", *flags)
    assert (status, output, len(errors.splitlines())) == (1, "", 1)
    assert message in errors


def test_no_more_of_the_file_is_read_than_the_windows_need(command, tiny_folder, tmp_path):
    (tmp_path / "text").write_bytes(TEXT.encode() * 2000 + b"\xff")
    status, output, _ = command("perplexity", tiny_folder, tmp_path / "text", "--context", 20, "--windows", 1, "--json")
    assert (status, json.loads(output)["tokens"]) == (0, 19)
