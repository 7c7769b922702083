import io
import re

from tokenizers import Tokenizer

from jax_engine import SamplingParams
from tests import tiny, vision
from tests.media.reading import saved

SMALL = ("--max_num_batched_tokens", 32)


def test_chat_answer_equals_the_python_apis_and_ends_with_its_speed(command, tiny_folder, tiny_llm, cache_home):
    status, out, err = command("generate", tiny_folder, "Why?", "--system", "Be brief.", "--max-tokens", 20, *SMALL)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    (expected,) = tiny_llm.chat(messages, SamplingParams(temperature=0, max_tokens=20), use_tqdm=False)
    assert (status, out) == (0, expected.outputs[0].text + "\n")
    prompt = len(expected.prompt_token_ids)
    new = len(expected.outputs[0].token_ids)
    assert re.search(rf"\[{prompt} prompt tokens in [\d.]+ s, {new} new tokens at [\d.]+ tokens/s.*\]\n$", err)
    assert any((cache_home / "jax-engine").iterdir()), "compiled steps are kept"


def test_raw_prompt_from_standard_input_is_sampled_as_asked(command, tiny_folder, tiny_llm, monkeypatch):
    options = {"seed": 3, "top_k": 40, "repetition_penalty": 1.5, "stop": "e"}
    monkeypatch.setattr("sys.stdin", io.StringIO("Once upon"))
    flags = [f"--{name}={value}" for name, value in options.items()]
    status, out, _ = command("generate", tiny_folder, "-", "--raw", *flags, *SMALL)
    (expected,) = tiny_llm.generate("Once upon", SamplingParams(max_tokens=None, **options), use_tqdm=False)
    assert (status, out) == (0, expected.outputs[0].text + "\n")


def test_a_prompt_that_spells_a_special_token_is_text_and_the_model_sets_the_longest_answer(command, tmp_path):
    folder = tiny.write_model(tmp_path / "model")
    (folder / "generation_config.json").write_text('{"max_new_tokens": 3}')
    _, _, err = command("generate", folder, "</s>", *SMALL)
    assert re.search(rf"\[{4 + len('user: </s>assistant: ')} prompt tokens in [\d.]+ s, 3 new tokens", err)


def test_images_from_paths_get_transformers_answer_and_a_bad_one_is_named(command, tmp_path):
    folder = vision.write_model(tmp_path / "model", "idefics3")
    image = tmp_path / "picture.png"
    image.write_bytes(saved(vision.images("one")[0]))
    line = ["generate", folder, vision.PROMPTS["one"][1], "--image", image, "--dtype", "float32", *SMALL]
    status, out, _ = command(*line, "--max-tokens", 5)
    expected = vision.golden("idefics3")["prompts"]["one"]["answer"][:5]
    assert (status, out) == (0, Tokenizer.from_file(str(folder / "tokenizer.json")).decode(expected) + "\n")
    for name, reason in [("absent.png", "cannot be read"), ("config.json", "is not a PNG")]:
        status, _, err = command(*line, "--image", folder / name)
        assert status and f"--image {folder / name} {reason}" in err
