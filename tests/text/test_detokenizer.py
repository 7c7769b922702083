"""Compares the joined stream with a decode of all the tokens, to which the stop rule is applied naively."""

import tracemalloc
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_engine.text.detokenizer import StreamDetokenizer
from tests.text.families import byte_level, sentencepiece

BAD = "\N{REPLACEMENT CHARACTER}"
FAMILIES = {"byte level": byte_level(), "sentencepiece": sentencepiece()}


@pytest.fixture(scope="module", params=FAMILIES)
def loaded(request, tmp_path_factory):
    family = FAMILIES[request.param]
    return family, family.load(tmp_path_factory.mktemp("tokenizer"))


def stream(tokenizer, prompt, tokens, stop=(), include=False, skip=True, min_tokens=0):
    """Returns the text sent for each token that was taken, then for the flush, and the stop string."""
    sampling = SimpleNamespace(
        is_structured=False, stop=stop, include_stop_str_in_output=include, skip_special_tokens=skip
    )
    detokenizer = StreamDetokenizer(tokenizer, tuple(prompt), sampling)
    sent = []
    stopped = None
    for count, token in enumerate(tokens, 1):
        text, stopped = detokenizer.push(token, count > min_tokens)
        sent.append(text)
        if stopped:
            break
    return [*sent, detokenizer.flush()], stopped


def whole(family, prompt, tokens, skip):
    def joined(ids):
        return b"".join(family.pieces[id] for id in ids if id < len(family.pieces) - 2 * skip)

    text = joined(tokens).decode(errors="replace")
    return text.removeprefix(" ") if family.drops_first_space and not joined(prompt) else text


def naive(family, prompt, tokens, stops, include, skip, min_tokens):
    """The text, how many tokens were taken, and the stop string: the first to be complete, and of those the longest."""
    seen = 0
    for count in range(1, len(tokens) + 1):
        text = whole(family, prompt, tokens[:count], skip).rstrip(BAD)
        for end in range(seen + 1, len(text) + 1) if count > min_tokens else ():
            if stop := max((stop for stop in stops if text[:end].endswith(stop)), key=len, default=None):
                return text[: end if include else end - len(stop)], count, stop
        seen = len(text)
    return whole(family, prompt, tokens, skip), len(tokens), None


def token_lists(family, valid):
    """With `valid`, only whole characters. The id after the last has no token."""
    ids = [
        id
        for id, piece in enumerate(family.pieces)
        if id > 255 and not (valid and BAD in piece.decode(errors="replace"))
    ]
    runs = [
        st.sampled_from([*ids, len(family.pieces)]).map(lambda id: [id]),
        st.sampled_from("ab é€😀").map(str.encode),
    ]
    if not valid:
        stray = st.sampled_from([b"\xe2", b"\x82", b"\xf0\x9f", b"\xff", b"\xed\xa0", b"\xc3"])
        runs += [stray, st.builds(bytes.__mul__, stray, st.integers(2, 12)), st.binary(min_size=1, max_size=3)]
    return st.lists(st.one_of(runs), min_size=1, max_size=12).map(lambda parts: [id for part in parts for id in part])


@settings(max_examples=300)
@given(
    data=st.data(),
    spans=st.lists(st.tuples(st.integers(0, 12), st.integers(1, 5), st.sampled_from(["", "", "b"])), max_size=3),
    include=st.booleans(),
    skip=st.booleans(),
    min_tokens=st.sampled_from([0, 0, 2, 5]),
)
def test_the_stream_is_the_whole_decode_cut_at_the_first_stop(loaded, data, spans, include, skip, min_tokens):
    family, tokenizer = loaded
    lists = token_lists(family, valid=False)
    prompt = data.draw(st.just([tokenizer.bos_token_id]) | lists)
    tokens = data.draw(lists)
    # Stop strings are cut from the text itself, since random ones seldom span tokens. A tail makes a near miss.
    text = whole(family, prompt, tokens, skip)
    stops = [stop for at, size, tail in spans if (stop := text[at : at + size].partition(BAD)[0] + tail)]
    sent, stopped = stream(tokenizer, prompt, tokens, stops, include, skip, min_tokens)
    assert ("".join(sent), len(sent) - 1, stopped) == naive(family, prompt, tokens, stops, include, skip, min_tokens)


@settings(max_examples=150)
@given(data=st.data(), skip=st.booleans())
def test_the_prompt_and_the_stream_make_the_librarys_own_decode(loaded, data, skip):
    """The library's byte fallback discards the valid characters next to an invalid byte, so it is no oracle there."""
    family, tokenizer = loaded
    prompt = data.draw(st.just([tokenizer.bos_token_id]) | token_lists(family, valid=True))
    tokens = data.draw(token_lists(family, valid=family.drops_first_space))
    sent, _ = stream(tokenizer, prompt, tokens, skip=skip)
    assert family.library.decode(prompt, skip) + "".join(sent) == family.library.decode(prompt + tokens, skip)


def test_text_is_held_only_while_it_could_begin_a_stop_string(loaded):
    sent, stopped = stream(loaded[1], b"x", b"aSTOxSTOPy", stop=["STOP"])
    assert (sent, stopped) == (["a", "", "", "", "STOx", "", "", "", "", ""], "STOP")


def test_a_character_is_sent_with_its_last_byte_and_invalid_bytes_are_not_hoarded(loaded):
    sent, _ = stream(loaded[1], b"x", "€".encode() + b"\xff" * 50 + b"\xe2")
    assert sent == ["", "", "€", *[BAD] * 50, "", BAD]


def test_an_answer_does_not_finish_the_prompts_last_character(loaded):
    sent, _ = stream(loaded[1], b"a\xe2\x82", b"\xac" + "é".encode())
    assert "".join(sent) == BAD + "é"


def test_the_first_space_is_dropped_only_once(tmp_path):
    family = FAMILIES["sentencepiece"]
    tokenizer = family.load(tmp_path)
    tokens = [family.library.token_to_id(spelling) for spelling in ("▁", "▁a")]
    assert "".join(stream(tokenizer, [tokenizer.bos_token_id], tokens)[0]) == " a"


def test_a_stop_string_that_was_complete_before_min_tokens_does_not_stop_later(loaded):
    sent, stopped = stream(loaded[1], b"x", b"abcab", stop=["ab"], min_tokens=2)
    assert ("".join(sent), stopped) == ("abc", "ab")


def test_the_longest_stop_string_wins_among_many_that_nearly_match(loaded):
    stops = [f"{'a' * 1000}{index:03}a" for index in range(254)] + ["7a", "007a"]
    sent, stopped = stream(loaded[1], b"x", b"a" * 1500 + b"007ab", stop=stops)
    assert ("".join(sent), stopped) == ("a" * 500, stops[7])


def test_the_choices_of_a_call_hold_its_stop_strings_once(loaded):
    stops = tuple(f"{index:03}" * 300 for index in range(256))
    sampling = SimpleNamespace(
        is_structured=False, stop=stops, include_stop_str_in_output=False, skip_special_tokens=True
    )
    choices = [StreamDetokenizer(loaded[1], (1,), sampling)]
    tracemalloc.start()
    choices += [StreamDetokenizer(loaded[1], (1,), sampling) for _ in range(100)]
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1000 * len(choices)
