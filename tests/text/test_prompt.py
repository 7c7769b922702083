"""Prompts get the same tokens as from the tokenizers library, and the context length bounds the work."""

import random
from itertools import count

import pytest
from tokenizers import AddedToken, processors

from jax_engine.core import pacing
from jax_engine.core.checks import InvalidRequestError
from jax_engine.text import pieces, template_program
from jax_engine.text.chat_template import ChatInput
from jax_engine.text.prompt import PromptEncoder
from tests.text.families import trained

TURNS = "{{ bos_token }}{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
PARTS = ["the", " river", " ", "\n", "=", "1", "a", "é", "漢字", "。", "'s", "_", "<|end|>", "</s>", "😀"]
DEEP_ARGUMENTS = '{"a": ' + "[" * 800 + "]" * 800 + "}"
USER = {"role": "user", "content": "the river"}


@pytest.fixture(params=["byte level", "sentencepiece"])
def family(request):
    family = trained(request.param)
    family.library.add_special_tokens([AddedToken("<|end|>", rstrip=True)])
    return family


@pytest.fixture
def tokenizer(family, tmp_path):
    return family.load(tmp_path, chat_template=TURNS)


@pytest.fixture
def tokenised(tokenizer, monkeypatch):
    """The length of each text that reaches the library."""
    lengths = []
    encode = tokenizer.encode_piece
    monkeypatch.setattr(tokenizer, "encode_piece", lambda text: lengths.append(len(text)) or encode(text))
    return lengths


def mixed_text(seed):
    choose = random.Random(seed).choice
    return "".join(choose(PARTS) * choose([1, 1, 1, 1, 1, 2, 3, choose([5, 70, 301])]) for _ in range(300))


def test_a_text_in_pieces_has_the_tokens_of_the_whole(family, tokenizer, monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE_CHARACTERS", 200)
    encoder = PromptEncoder(tokenizer, 10**5)
    for text in map(mixed_text, range(8)):
        whole = family.library.encode(text).ids
        assert len(list(pieces.spans(tokenizer.encode_piece, text))) > 3
        assert encoder.encode(text, "prompt", True) == encoder.encode(text, "prompt", True, keep=10**5) == whole
        blocks = (text[start : start + 300] for start in range(0, len(text), 300))
        assert list(pieces.encode_blocks(tokenizer.encode_piece, blocks)) == whole[1:]


@pytest.mark.parametrize("keep", [2, 50, 700, 10**5])
@pytest.mark.parametrize("layout", ["<s> $A", "<s> $A </s>"])
def test_truncation_keeps_the_added_tokens_as_the_library_does(family, tmp_path, monkeypatch, layout, keep):
    monkeypatch.setattr(pieces, "_PIECE_CHARACTERS", 200)
    library = family.library
    text = mixed_text(0)
    specials = [(token, library.token_to_id(token)) for token in ("<s>", "</s>")]
    library.post_processor = processors.TemplateProcessing(layout, special_tokens=specials)
    encoder = PromptEncoder(family.load(tmp_path), 10**5)
    library.enable_truncation(keep, direction="left")
    assert encoder.encode(text, "prompt", True, keep) == library.encode(text).ids


def test_truncation_keeps_a_bos_that_the_template_or_the_caller_wrote(family, tokenizer):
    encoder = PromptEncoder(tokenizer, 100)
    whole = tokenizer.apply_chat_template([USER] * 20)
    chat = tokenizer.render(ChatInput(messages=[USER] * 20))
    for prompt in (chat, chat.text, whole):
        assert encoder.encode(prompt, "prompt", False, keep=9) == [tokenizer.bos_token_id, *whole[-8:]]
    assert encoder.encode(whole[1:], "prompt", False, keep=9) == whole[-9:]


def test_truncation_does_not_put_a_turn_marker_before_a_messages_text(family, tmp_path):
    family.library.post_processor = processors.Sequence([])
    tokenizer = family.load(tmp_path, chat_template="<s>user {{ messages[0].content }}")
    encoder = PromptEncoder(tokenizer, 100)
    chat = tokenizer.render(ChatInput(messages=[USER | {"content": "the system rose"}]))
    assert tokenizer.bos_token_id not in encoder.encode(chat, "messages", False, keep=3)


@pytest.mark.parametrize("unit", ["the river 漢字。", "a", " "])
@pytest.mark.parametrize("length", [1_500_000, 10_000_000])
def test_a_huge_text_is_refused_or_truncated_for_a_fraction_of_its_work(tokenizer, tokenised, unit, length):
    encoder = PromptEncoder(tokenizer, 131_072 if len(unit) == 1 else 8192)
    text = unit * (length // len(unit))
    with pytest.raises(InvalidRequestError, match=r"maximum context length is (131072|8192) tokens") as caught:
        encoder.encode(text, "prompt", True)
    assert caught.value.field == "prompt"
    assert len(encoder.encode(text, "prompt", True, keep=50)) == 50
    assert sum(tokenised) < 150_000


def test_tokenising_stops_once_past_the_context(tokenizer, tokenised):
    with pytest.raises(InvalidRequestError, match="8192 tokens, and there are more than 8192 in prompt"):
        PromptEncoder(tokenizer, 8192).encode("漢 é😀" * 200_000, "prompt", True)
    assert sum(tokenised) < 40_000


def test_a_long_text_of_long_tokens_fits(family, tokenizer):
    text = "=" * 100_000
    assert PromptEncoder(tokenizer, 8192).encode(text, "prompt", True) == family.library.encode(text).ids


def test_long_work_gives_way_between_its_pieces(tokenizer):
    pauses = count()
    before = pacing.pacer.set(pauses.__next__)
    try:
        PromptEncoder(tokenizer, 10**5).encode("the river " * 10_000, "prompt", True)
    finally:
        pacing.pacer.reset(before)
    assert next(pauses) >= 5


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("messages", {"messages": [USER | {"content": "a" * 2**21}]}),
        ("messages", {"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": DEEP_ARGUMENTS}]}]}),
        ("tools", {"tools": [{"parameters": {"enum": [0] * 2**18}}]}),
        ("documents", {"variables": {"documents": [{"a" * 2**21: ""}]}}),
        ("chat_template_kwargs", {"variables": {"date": "a" * 2**21}}),
    ],
)
def test_a_huge_conversation_is_refused_before_it_is_rendered(tokenizer, field, fields):
    chat = ChatInput(**{"messages": [USER], **fields}, template="{{ raise_exception('rendered') }}")
    with pytest.raises(InvalidRequestError, match="maximum context length is 100 tokens") as caught:
        tokenizer.render(chat, PromptEncoder(tokenizer, 100).limit)
    assert caught.value.field == field


def test_a_template_is_stopped_once_it_has_written_too_much(tokenizer):
    template = "{% for _ in range(99) %}{{ messages[0].content }}{% endfor %}{{ raise_exception('the end') }}"
    with pytest.raises(InvalidRequestError, match="at most 1048576 characters"):
        tokenizer.render(
            ChatInput(messages=[USER | {"content": "a" * 10**5}], template=template),
            PromptEncoder(tokenizer, 100).limit,
        )


def test_a_template_is_stopped_once_it_has_taken_too_long(tokenizer, monkeypatch):
    monkeypatch.setattr(template_program.time, "thread_time", count().__next__)
    template = "{% for _ in messages %}{% for _ in messages %}{% endfor %}{% endfor %}"
    with pytest.raises(InvalidRequestError, match="more than 2 s to render"):
        tokenizer.render(ChatInput(messages=[USER] * 50, template=template), PromptEncoder(tokenizer, 100).limit)
