"""Every way to give an image in Python gets transformers' answer, on a tiny SmolVLM."""

import asyncio

import numpy as np
import pytest
from PIL import Image

from jax_engine import LLM, SamplingParams
from jax_engine.core.checks import InvalidRequestError
from jax_engine.ray import Generate
from tests import vision
from tests.media.reading import data_url, saved

NEW_TOKENS = 5  # After these, transformers picks an id that has no token, which the engine never does.
GREEDY = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
SETTINGS = {"dtype": "float32", "max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 32}
GOLDEN = {
    key: prompt | {"answer": prompt["answer"][:NEW_TOKENS]}
    for key, prompt in vision.golden("idefics3")["prompts"].items()
    if key in ("one", "two")
}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with LLM(vision.write_model(tmp_path_factory.mktemp("model"), "idefics3"), **SETTINGS) as llm:
        yield llm


def as_url(pixels):
    return {"type": "image_url", "image_url": {"url": data_url(saved(pixels))}}


def assert_is_golden(result, key):
    assert result.prompt_token_ids == GOLDEN[key]["tokens"]
    assert result.outputs[0].token_ids == GOLDEN[key]["answer"]


def test_chats_answer_whole_and_streamed(llm):
    chats = [vision.chat(key, as_url) for key in GOLDEN]
    for key, result in zip(GOLDEN, llm.chat(chats, GREEDY, use_tqdm=False), strict=True):
        assert_is_golden(result, key)
    assert [token for delta in llm.stream(chats[0], GREEDY) for token in delta.token_ids] == GOLDEN["one"]["answer"][
        :NEW_TOKENS
    ]


@pytest.mark.parametrize("key", GOLDEN)
def test_multi_modal_data_goes_with_a_text_its_ids_or_expanded_ids(llm, key):
    tokenizer = llm.get_tokenizer()
    text = tokenizer.apply_chat_template(vision.chat(key), add_generation_prompt=True, tokenize=False)
    images = list(map(Image.fromarray, vision.images(key)))
    data = {"multi_modal_data": {"image": images if key == "two" else images[0], "video": []}}
    forms = [{"prompt": text}, {"prompt_token_ids": tokenizer.encode(text)}]
    forms.append({"prompt": text, "multi_modal_uuids": {"image": ["a"]}, "mm_processor_kwargs": {}})
    forms.append({"prompt_token_ids": np.array(GOLDEN[key]["tokens"])})
    for result in asyncio.run(llm.agenerate([form | data for form in forms], GREEDY)):
        assert_is_golden(result, key)


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"multi_modal_data": {"audio": np.zeros(9)}}, "multi_modal_data.audio"),
        ({"multi_modal_data": [1]}, "multi_modal_data"),
        ({"multi_modal_data": {"image": [b"GIF89a"]}}, "multi_modal_data.image[0]"),
        ({"multi_modal_data": {"image": __file__}}, "multi_modal_data.image"),
        ({"multi_modal_data": {"image": np.zeros((2, 9, 9, 3))}}, "prompt"),
        ({"multi_modal_data": {"image": None}, "multi_modal_uuids": {"image": "a"}}, "multi_modal_uuids"),
        ({"multi_modal_data": {}, "mm_processor_kwargs": {"size": {}}}, "mm_processor_kwargs"),
        ({"mm_processor_kwargs": {"do_image_splitting": False}}, "mm_processor_kwargs"),
    ],
)
def test_a_bad_prompt_names_its_field(llm, fields, field):
    with pytest.raises(InvalidRequestError) as refusal:
        llm.generate({"prompt": "<image>?", **fields}, GREEDY, use_tqdm=False)
    assert refusal.value.field == field


def test_truncation_drops_a_cut_image_and_keeps_the_next(llm):
    first, second = vision.images("two")
    kept = {"prompt": " with <image>?", "multi_modal_data": {"image": second}}
    (expected,) = llm.generate(kept, GREEDY, use_tqdm=False)
    whole = {"prompt": "<image> with <image>?", "multi_modal_data": {"image": [first, second]}}
    options = {"truncate_prompt_tokens": len(expected.prompt_token_ids) + 15}
    (result,) = llm.generate(whole, GREEDY, use_tqdm=False, tokenization_kwargs=options)
    assert result.prompt_token_ids == expected.prompt_token_ids
    assert result.outputs[0].token_ids == expected.outputs[0].token_ids


def test_rays_rows_may_hold_images_and_a_broken_one_fails_alone(llm, monkeypatch):
    monkeypatch.setattr("jax_engine.ray.LLM", lambda _: llm)
    forms = [Image.fromarray, np.asarray, saved, lambda pixels: data_url(saved(pixels)), lambda _: b"broken"]
    rows = [vision.chat("one", lambda pixels, form=form: {"type": "image", "image": form(pixels)}) for form in forms]
    columns = Generate("tiny", GREEDY)({"messages": np.array(rows, object)})
    assert columns["generated_tokens"] == [GOLDEN["one"]["answer"]] * 4 + [[]]
    assert columns["__inference_error_param__"] == [""] * 4 + ["messages[0].content[0]"]


def test_a_saved_checkpoint_still_takes_images(llm, tmp_path):
    llm.save(tmp_path / "saved")
    with LLM(tmp_path / "saved", **SETTINGS) as again:
        assert_is_golden(again.chat(vision.chat("one", as_url), GREEDY, use_tqdm=False)[0], "one")


def test_a_text_model_refuses_an_image_and_says_why(tiny_llm):
    with pytest.raises(InvalidRequestError, match=r"content\[0\] is an image.* it is a text-only model"):
        tiny_llm.chat(vision.chat("one", as_url), use_tqdm=False)
