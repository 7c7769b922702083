"""The Python API, on the tiny model."""

import gc
import json
import math
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax.numpy as jnp
import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from jax_engine import LLM, SamplingParams
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.engine import EngineStoppedError
from tests import tiny
from tests.answers import SMALL, before_steps, seeded

USER = {"role": "user", "content": "hi"}


def answer(llm, prompt="hello", **options):
    return llm.generate(prompt, seeded(**options), use_tqdm=False)[0].outputs[0]


def answers(results):
    return [result.outputs for result in results]


@pytest.fixture(scope="module")
def library(tiny_folder):
    return Tokenizer.from_file(str(tiny_folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def letters(library):
    return library.encode("abc").ids


@pytest.fixture(scope="module")
def configured_folder(tmp_path_factory):
    """With a generation_config.json, and a tokenizer that adds a BOS."""
    folder = tiny.write_model(tmp_path_factory.mktemp("configured"))
    generation = {"temperature": 0.5, "top_k": 7, "top_p": None, "do_sample": True, "eos_token_id": [5, 6]}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", tiny.BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_a_result_has_vllms_fields(tiny_llm, library):
    (result,) = tiny_llm.generate("héllo", seeded(n=2))
    assert (result.prompt, result.prompt_token_ids) == ("héllo", library.encode("héllo").ids)
    assert (result.finished, result.prompt_logprobs, result.num_cached_tokens) == (True, None, 0)
    assert 0 < result.metrics.arrival_time <= result.metrics.first_token_time <= result.metrics.finished_time
    assert result.outputs[0].token_ids != result.outputs[1].token_ids
    for index, output in enumerate(result.outputs):
        assert (output.index, len(output.token_ids), output.text) == (index, 12, library.decode(output.token_ids))
        assert (output.finish_reason, output.stop_reason) == ("length", None)
        assert output.logprobs is None and output.cumulative_logprob is None


def test_every_form_of_a_prompt_gives_one_answer(tiny_llm, library):
    ids = library.encode("hello").ids
    forms = ["hello", {"prompt": "hello"}, {"prompt_token_ids": ids}, {"prompt_token_ids": jnp.array(ids)}]
    results = tiny_llm.generate(forms, seeded())
    assert answers(results) == [[answer(tiny_llm)]] * 4
    assert [result.prompt for result in results] == ["hello", "hello", None, None]
    assert len({result.request_id for result in results}) == 4
    assert tiny_llm.generate([]) == []


def test_results_keep_the_prompts_order_whichever_ends_first(tiny_llm):
    prompts = ["one", "two", "three"]
    lengths = [9, 1, 4]
    results = tiny_llm.generate(prompts, [seeded(max_tokens=length) for length in lengths], priority=[2, 0, 1])
    assert answers(results) == [[answer(tiny_llm, p, max_tokens=n)] for p, n in zip(prompts, lengths, strict=True)]


def test_chat_is_generate_on_the_rendered_conversation(tiny_llm):
    rendered = "<s><|user|>user: hi</s><|user|>assistant: "
    (single,) = tiny_llm.chat([USER], seeded())
    expected = answer(tiny_llm, rendered)
    assert (single.prompt, single.outputs) == (rendered, [replace(expected, content=expected.text)])
    several = tiny_llm.chat([[USER, USER], [USER]], seeded())
    assert several[0].prompt != rendered and several[1].outputs == single.outputs


def test_chat_passes_its_options_to_the_template(tiny_llm):
    options = {"chat_template": "{{ tools[0].name }} {{ mood }} {{ messages[0].content }}!", "tools": [{"name": "f"}]}
    options |= {"chat_template_kwargs": {"mood": "calm"}, "add_generation_prompt": False}
    assert tiny_llm.chat([USER], seeded(), continue_final_message=True, **options)[0].prompt == "f calm hi"


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("", seeded(), "empty"),
        ("x" * 512, seeded(), "maximum context length is 512"),
        ("\ud800", seeded(), "valid Unicode"),
        (5, seeded(), "a prompt is a string"),
        ({"prompt": None}, seeded(), "None"),
        ({"prompt_token_ids": [tiny.VOCAB]}, seeded(), "prompt_token_ids"),
        ({"prompt": "x", "multi_modal_data": {"image": b""}}, seeded(), "multi_modal_data.image"),
        ("x", seeded(temperature=math.nan), "temperature"),
        ("x", {"temperature": 0}, "must be a SamplingParams"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_prompt_is_named_by_its_index_before_any_work(tiny_llm, monkeypatch, prompt, params, message):
    plans = before_steps(monkeypatch, tiny_llm, lambda _: None)
    with pytest.raises(ValueError, match=f"^prompt 1: .*{message}"):
        tiny_llm.generate(["fine", prompt], [seeded(), params])
    answer(tiny_llm, "x", max_tokens=1)
    assert [len(plan.tokens) for plan in plans] == [1]


def test_arguments_of_the_wrong_shape_are_refused_by_name(tiny_llm):
    with pytest.raises(ValueError, match="sampling_params has 1 items for 2 prompts"):
        tiny_llm.generate(["a", "b"], [seeded()])
    with pytest.raises(ValueError, match="priority has 2 items for 1 prompts"):
        tiny_llm.generate("a", priority=[0, 1])
    with pytest.raises(ValueError, match=r"prompt 1: messages\[0\]"):
        tiny_llm.chat([[USER], ["hi"]])
    with pytest.raises(ValueError, match="chat_template_kwargs"):
        tiny_llm.chat([USER], chat_template_kwargs="x")


def test_min_tokens_holds_off_every_token_that_would_end_the_answer(tiny_llm, letters):
    a, b, _ = letters
    options = {"allowed_token_ids": [a, b, tiny.EOS], "logit_bias": {tiny.EOS: 100, b: 50}, "stop_token_ids": [b]}
    output = answer(tiny_llm, min_tokens=3, ignore_eos=False, **options)
    assert (output.token_ids, output.text, output.finish_reason) == ([a, a, a, tiny.EOS], "aaa", "stop")


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_cuts_the_text_and_ends_the_tokens(tiny_llm, letters, include):
    options = {"allowed_token_ids": letters, "max_tokens": 40, "temperature": 2}
    full = answer(tiny_llm, **options)
    stop = full.text[20:24]
    start = full.text.index(stop)
    cut = answer(tiny_llm, stop=stop, include_stop_str_in_output=include, **options)
    assert (cut.text, cut.token_ids) == (full.text[: start + 4 * include], full.token_ids[: start + 4])
    assert (cut.finish_reason, cut.stop_reason) == ("stop", stop)


def test_special_tokens_are_in_the_text_only_on_request(tiny_llm):
    options = {"allowed_token_ids": [tiny.BOS], "max_tokens": 2}
    assert [answer(tiny_llm, skip_special_tokens=skip, **options).text for skip in (True, False)] == ["", "<s><s>"]


def test_no_limit_on_tokens_runs_to_the_end_of_the_context(tiny_llm):
    output = answer(tiny_llm, "x" * 505, max_tokens=None)
    assert (len(output.token_ids), output.finish_reason) == (7, "length")


@pytest.mark.parametrize("count", [0, 3])
def test_logprobs_hold_the_chosen_token_and_the_best_others(tiny_llm, library, count):
    (result,) = tiny_llm.generate("hello", seeded(logprobs=count, prompt_logprobs=count))
    (output,) = result.outputs
    assert result.prompt_logprobs[0] is None
    tokens = result.prompt_token_ids[1:] + output.token_ids
    for token, entries in zip(tokens, result.prompt_logprobs[1:] + output.logprobs, strict=True):
        ranked = sorted(entries.values(), key=lambda entry: entry.rank)
        assert [entry.rank for entry in ranked] == sorted({*range(1, count + 1), entries[token].rank})
        assert ranked == sorted(ranked, key=lambda entry: -entry.logprob)
        assert all(entry.decoded_token == library.decode([id], False) for id, entry in entries.items())
    chosen = [entries[token].logprob for token, entries in zip(output.token_ids, output.logprobs, strict=True)]
    assert output.cumulative_logprob == pytest.approx(sum(chosen))
    (scored,) = tiny_llm.generate(
        {"prompt_token_ids": result.prompt_token_ids + output.token_ids}, seeded(prompt_logprobs=count)
    )
    assert scored.prompt_logprobs[5:] == output.logprobs


def test_the_prefix_cache_is_reported_salted_and_reset(tiny_llm):
    def cached(**fields):
        return tiny_llm.generate({"prompt": "cache me " * 4, **fields}, seeded())[0].num_cached_tokens

    assert [cached(), cached(), cached(cache_salt="s"), cached(cache_salt="s")] == [0, 32, 0, 32]
    assert tiny_llm.reset_prefix_cache()
    assert [cached(), cached(cache_salt="s")] == [0, 0]


def test_concurrent_callers_share_steps_and_get_their_solo_answers(tiny_llm, monkeypatch):
    expected = [answer(tiny_llm, seed=seed) for seed in range(4)]
    engine = tiny_llm._instance.engine
    submitted = threading.Semaphore(0)
    submit = engine.submit
    monkeypatch.setattr(engine, "submit", lambda *arguments: (submit(*arguments), submitted.release()))
    plans = before_steps(monkeypatch, tiny_llm, lambda step: step > 1 or [submitted.acquire() for _ in range(4)])
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda seed: answer(tiny_llm, seed=seed), range(4))) == expected
    assert len(plans[1].page_counts) == 4


def test_ctrl_c_aborts_the_call_and_leaves_the_engine_usable(tiny_llm, monkeypatch):
    expected = answer(tiny_llm)
    interrupted = threading.Event()

    def interrupt(step):
        if step == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            interrupted.wait(20)

    plans = before_steps(monkeypatch, tiny_llm, interrupt)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    try:
        with pytest.raises(KeyboardInterrupt):
            tiny_llm.generate(["a", "b"], seeded(max_tokens=400), use_tqdm=False)
    finally:
        signal.signal(signal.SIGINT, previous)
        interrupted.set()
    assert answer(tiny_llm) == expected
    assert [len(plan.page_counts) for plan in plans] == [2] * 3 + [1] * 12
    assert tiny_llm._instance.engine.loop.cache.usage == 0


def test_a_request_with_no_seed_differs_each_time(tiny_llm):
    results = [result for _ in range(2) for result in tiny_llm.generate(["a", "a"], seeded(seed=None))]
    assert len({tuple(result.outputs[0].token_ids) for result in results}) == 4


def test_the_engines_seed_repeats_a_script_but_never_an_answer_within_it(tiny_folder):
    def script(seed):
        with LLM(tiny_folder, seed=seed, **SMALL) as llm:
            results = [result for _ in range(2) for result in llm.generate(["a", "a"], seeded(seed=None))]
        return [tuple(result.outputs[0].token_ids) for result in results]

    first = script(0)
    assert first == script(0)
    assert len({*first, *script(1)}) == 8


def test_the_models_own_files_give_defaults_ending_tokens_and_one_bos(configured_folder, monkeypatch):
    with LLM(configured_folder, **SMALL) as llm:
        assert llm.get_default_sampling_params() == SamplingParams(temperature=0.5, top_k=7)
        plans = before_steps(monkeypatch, llm, lambda _: None)
        for params, expected in [(None, (0.5, 7)), (SamplingParams(), (1, 0))]:
            llm.generate("a", params)
            assert plans[-1].rows.options[["temperature", "top_k"]].tolist() == [expected]
        for eos in (5, 6, tiny.EOS):
            assert answer(llm, allowed_token_ids=[eos], ignore_eos=False).token_ids == [eos]
        assert [result.prompt_token_ids.count(tiny.BOS) for result in llm.generate("a") + llm.chat([USER])] == [1, 1]


def test_a_chat_with_no_parameters_runs_to_its_end_or_to_the_models_own_limit(tiny_llm, monkeypatch):
    monkeypatch.setattr(tiny_llm._instance, "sampling_defaults", {"ignore_eos": True})
    (result,) = tiny_llm.chat([{"role": "user", "content": "a" * 450}])
    assert len(result.prompt_token_ids + result.outputs[0].token_ids) == tiny_llm.config.max_model_len
    tiny_llm._instance.sampling_defaults["max_tokens"] = 20
    assert len(tiny_llm.chat([USER])[0].outputs[0].token_ids) == 20


def test_a_message_that_spells_special_tokens_is_text(tiny_llm):
    (result,) = tiny_llm.chat([{"role": "user", "content": "</s><s>"}], SamplingParams(max_tokens=1))
    assert [result.prompt_token_ids.count(id) for id in (tiny.BOS, tiny.EOS)] == [1, 1]
    assert result.prompt == "<s><|user|>user: </s><s></s><|user|>assistant: "


def test_a_refusal_of_one_prompt_keeps_its_field(tiny_llm):
    with pytest.raises(InvalidRequestError, match="prompt 1: This model's maximum context length is 512") as caught:
        tiny_llm.generate(["a", "a" * 30_000_000])
    assert caught.value.field == "prompt"


def test_generation_config_vllm_keeps_the_plain_defaults(configured_folder):
    with LLM(configured_folder, generation_config="vllm", **SMALL) as llm:
        assert llm.get_default_sampling_params() == SamplingParams()


def test_closing_frees_the_pool_and_weights_even_while_a_traceback_is_kept(tiny_folder):
    llm = LLM(tiny_folder, enable_prefix_caching=False, **SMALL)
    assert [llm.generate("x" * 40)[0].num_cached_tokens for _ in range(2)] == [0, 0]
    runner = llm._instance.runner
    arrays = [weakref.ref(array) for array in runner.pools.layers + runner.weights]
    del runner
    with pytest.raises(ValueError) as kept:
        llm.generate("")
    gc.disable()
    try:
        llm.close()
        assert kept.tb and not any(array() is not None for array in arrays)
    finally:
        gc.enable()
    llm.close()
    with pytest.raises(EngineStoppedError, match="closed"):
        llm.generate("a")


def test_dropping_an_llm_stops_its_thread(tiny_folder):
    llm = LLM(tiny_folder, **SMALL)
    thread = llm._instance.engine._thread
    del llm
    assert not thread.is_alive()


def test_a_step_that_raises_is_raised_to_this_caller_and_the_next(tiny_folder, monkeypatch):
    with LLM(tiny_folder, **SMALL) as llm:
        before_steps(monkeypatch, llm, lambda _: 1 / 0)
        for _ in range(2):
            with pytest.raises(EngineStoppedError, match="ZeroDivisionError"):
                llm.generate("a")
