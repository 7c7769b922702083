"""Every image of a conversation reaches the prompt, in order, and nothing else spells one."""

import base64

import jinja2
import pytest
from PIL import Image

from jax_engine.core.checks import InvalidRequestError
from jax_engine.media.reader import ImageSource
from jax_engine.text.chat import ChatEncoder, ChatSettings
from jax_engine.text.conversation import Conversation
from tests.media.reading import blank, data_url, load, saved
from tests.oracle import processor_cases as cases
from tests.text.history.templates import TEMPLATES

PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
_PARTS = (
    "{% for part in m.content %}{% if part.type == 'image' %}" + PLACEHOLDER + "{% elif part.type == 'text' %}"
    "{{ part.text | trim }}{% endif %}{% endfor %}"
)
_TURNS = "{% for m in messages %}<s>{{ m.role }}:CONTENT</s>{% endfor %}"
ONLY_PARTS = _TURNS.replace("CONTENT", _PARTS)
EITHER = _TURNS.replace("CONTENT", "{% if m.content is string %}{{ m.content }}{% else %}" + _PARTS + "{% endif %}")
WITH_PARTS = {
    "only parts": ONLY_PARTS,
    "either": EITHER,
    "images from users only": EITHER.replace("== 'image'", "== 'image' and m.role == 'user'"),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = cases.write(tmp_path_factory.mktemp("model"), "qwen3_5", EITHER)
    return load(folder, mm_processor_kwargs={"min_pixels": 1024})


def render(model, messages, template=None, **fields):
    chats = ChatEncoder(model.tokenizer, model.encoder, ChatSettings(template=template, tool_call_parser="hermes"))
    return chats.render(Conversation(messages=messages, **fields))


def image(tokens):
    return {"type": "image", "image": blank(32 * tokens, 32)}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def decoded(model, prompt):
    return model.tokenizer.decode(model.encoder.encode(prompt, "messages", False))


def spelt(tokens):
    return PLACEHOLDER.replace("<|image_pad|>", "<|image_pad|>" * tokens)


@pytest.mark.parametrize("template", WITH_PARTS.values(), ids=WITH_PARTS)
def test_a_template_that_takes_parts_renders_as_plain_jinja_does(model, template):
    messages = [user(image(1), text(" One "), text("two"), image(2), image(3)), user(text("Well?"))]
    expected = jinja2.Template(template).render(messages=messages)
    assert render(model, messages, template).text == expected
    assert model.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False) == expected


def test_a_template_that_takes_only_parts_shows_a_string(model):
    assert render(model, [{"role": "user", "content": "Hello"}], ONLY_PARTS).text == "<s>user:Hello</s>"


@pytest.mark.parametrize("template", (TEMPLATES | WITH_PARTS).values(), ids=TEMPLATES | WITH_PARTS)
def test_each_image_stands_beside_its_text_in_any_role_and_any_template(model, template):
    def said(role, number, **fields):
        return {"role": role, "content": [text(f"W{number}W"), image(number)], **fields}

    calls = [{"id": id, "type": "function", "function": {"name": "look", "arguments": "{}"}} for id in "ab"]
    messages = [
        *(said("system", 1), said("user", 2), said("user", 3), said("assistant", 4, tool_calls=calls)),
        *(said("tool", 5, tool_call_id="b"), said("tool", 6, tool_call_id="a"), said("assistant", 7), said("user", 8)),
    ]
    prompt = render(model, messages, template, tools=[{"type": "function", "function": {"name": "look"}}])
    assert len(prompt.images) == 8
    assert [number for number in range(1, 9) if f"W{number}W{spelt(number)}" not in decoded(model, prompt)] == []


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (EITHER.replace("in messages", "in messages[-5:]"), "wrote 5 placeholders"),
        ("{% for m in messages %}{{ m.content[:20] }}{% endfor %}", "a place that the chat template leaves out"),
    ],
)
def test_an_image_that_a_template_drops_is_refused(model, template, message):
    with pytest.raises(InvalidRequestError, match=message):
        render(model, [user(image(1)), {"role": "assistant", "content": "Yes"}] * 5 + [user(image(1))] * 5, template)


def test_every_shape_of_part_holds_the_same_image(model):
    pixels = cases.picture(32, 32)
    url = data_url(saved(pixels))
    parts = [
        {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        {"type": "image_url", "image_url": url},
        {"image_url": url},
        {"type": "input_image", "image_url": url},
        {"type": "image_pil", "image_pil": Image.fromarray(pixels)},
        {"type": "image", "image": saved(pixels)},
        {"type": "image", "url": url},
        {"type": "image", "base64": url.partition(",")[2]},
        {"type": "image", "image": base64.b64encode(saved(pixels)).decode()},
        {"type": "image", "image": model.reader.load(model.reader.open([ImageSource(pixels, "image")]))[0]},
    ]
    images = model.reader.load(render(model, [user(*parts)]).images)
    assert [(each.crops[0].pixels == pixels).all() for each in images] == [True] * len(parts)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "input_audio", "input_audio": {}}, "holds audio"),
        ({"type": "video_url", "video_url": {"url": "data:,"}}, "holds video"),
        ({"type": "image_embeds", "image_embeds": ""}, "holds an image's embeddings"),
        ({"type": "image"}, "must have an image or its URL"),
        ({"type": "input_image", "file_id": "file-1"}, "uploaded files are not supported"),
        ({"type": "image", "source": {"type": "url"}}, "only /v1/messages takes a source"),
        ({"type": "image", "path": "cat.png"}, "must have an absolute path"),
        ({"type": "image", "path": __file__}, "allowed-local-media-path"),
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}, "is not a PNG"),
    ],
)
def test_a_bad_part_is_named(model, part, message):
    with pytest.raises(InvalidRequestError, match=message) as refusal:
        render(model, [user(text("Hello")), user(text("Look"), part)])
    assert refusal.value.field == "messages[1].content[1]"


def test_images_beside_the_content_are_refused_and_not_dropped(model):
    with pytest.raises(InvalidRequestError, match=r"messages\[0\].images is not supported"):
        render(model, [user(text("Look")) | {"images": ["AAAA"]}])


def test_a_message_that_spells_a_placeholder_stays_text(model):
    prompt = render(model, [user(text(PLACEHOLDER), image(2))])
    assert model.encoder.encode(prompt, "messages", False).count(model.reader.token_id) == 2
    assert decoded(model, prompt) == f"<s>user:{PLACEHOLDER}{spelt(2)}</s>"


@pytest.mark.parametrize("placeholders", [0, 2])
def test_a_plain_prompt_needs_one_placeholder_for_each_image(model, placeholders):
    images = model.reader.open([ImageSource(blank(96, 32), "image")])
    prompt = "Look" + PLACEHOLDER * placeholders
    for form in (prompt, model.tokenizer.encode_piece(prompt)):
        with pytest.raises(InvalidRequestError, match=f"for each image; it has {placeholders} for 1"):
            model.encoder.encode(form, "prompt", False, None, images)


@pytest.mark.parametrize("name", ["smolvlm_smaller", "qwen3_5_budget", "gemma3", "gemma4_smaller"])
def test_truncation_keeps_an_image_with_its_markers_or_none_of_it(tmp_path, name):
    model = load(cases.write(tmp_path, name), mm_processor_kwargs=cases.CASES[name].options)
    markers = model.reader.processor.markers
    images = model.reader.open([ImageSource(blank(*size), "image") for size in [(99, 9), (50, 70), (64, 64)]])
    texts = [(markers.before + each.layout.text + markers.after).strip("\n") for each in images]
    prompt = "ab{0}cd{0}{0}ef".format(markers.before + markers.placeholder + markers.after)
    whole = model.encoder.encode(prompt, "prompt", False, None, images)
    spans = []
    for own in map(model.tokenizer.encode_piece, texts):
        start = next(at for at in range(spans[-1][1] if spans else 0, len(whole)) if whole[at : at + len(own)] == own)
        spans.append((start, start + len(own)))
    for cut in {max(edge + shift, 0) for span in spans for edge in span for shift in (-70, -2, -1, 0, 1)}:
        start = next((end for first, end in spans if first < cut < end), cut)
        for form in (prompt, whole):
            tokens = model.encoder.encode(form, "prompt", False, len(whole) - cut, images)
            assert list(tokens) == whole[start:], cut
        kept = [each.layout.text for each, (first, _) in zip(images, spans, strict=True) if first >= cut]
        assert [each.text for each in model.reader.load(images, tokens)] == kept
