"""Requests name an adapter as their model, and the admin loads and unloads adapters while they run."""

import numpy as np
import pytest

from jax_engine.serve.config import ServerConfig
from jax_engine.serve.preprocessor import Preprocessor
from tests.compilation import no_compilation
from tests.serve.admin.support import KEY, LOAD, UNLOAD, logprobs, refused, rpc_status
from tests.serve.grpc.clients import Caller, tokens
from tests.serve.http.web import CHAT, COMPLETIONS, GENERATE, MESSAGES, Web, body_for, openai_client, streamed_ids
from tests.serve.rig import wait_until
from tests.weights.adapters.support import peft_logprobs, write_adapter

TUNED = {"model": "tuned"}


def load(admin, name, path, **fields):
    return admin.send_json(LOAD, {"lora_name": name, "lora_path": path, **fields})


def test_every_route_and_rpc_runs_the_adapter_that_it_names(rig, web):
    np.testing.assert_allclose(logprobs(web, "tuned"), peft_logprobs(), atol=2e-4)
    tuned = web.ids(top=TUNED)
    assert web.ids(COMPLETIONS, top=TUNED) == tuned != web.ids()
    caller = Caller(rig, "ann")
    assert tokens([caller.generate(model="tuned")]) == tokens(caller.stream(model="tiny", lora_name="tuned")) == tuned

    def replies(model):
        greedy = {"model": model, "temperature": 0}
        chat = web.ask(CHAT, greedy | {"messages": MESSAGES, "max_tokens": 16})
        message = web.ask("/v1/messages", greedy | {"messages": MESSAGES, "max_tokens": 16})
        response = web.ask("/v1/responses", greedy | {"input": MESSAGES, "max_output_tokens": 16})
        assert chat["model"] == message["model"] == response["model"] == model
        texts = chat["choices"][0]["message"]["content"], message["content"][0]["text"]
        return {*texts, response["output"][0]["content"][0]["text"]}

    (with_adapter,), (without,) = replies("tuned"), replies("tiny")
    assert with_adapter != without


def test_a_loaded_adapter_is_listed_and_served_with_no_compilation_until_it_is_unloaded(rig, web, admin, folder):
    write_adapter(folder / "second", "llama_rslora")
    client = openai_client(rig.url, "ann")
    with no_compilation():
        load(admin, "team/second", "second").raise_for_status()
        np.testing.assert_allclose(logprobs(web, "team/second"), peft_logprobs("llama_rslora"), atol=2e-4)
    cards = [(card.id, card.parent) for card in client.models.list()]
    assert cards == [("tiny", None), ("tuned", "tiny"), ("team/second", "tiny")]
    assert client.models.retrieve("team/second").root == str(folder / "second")
    admin.send_json(UNLOAD, {"lora_name": "team/second"}).raise_for_status()
    assert "team/second" in refused(web.send_json(GENERATE, body_for(GENERATE, top={"model": "team/second"})), 404)
    refused(admin.send_json(UNLOAD, {"lora_name": "team/second"}), 404)


def test_adapters_load_and_unload_over_grpc(rig, web, folder):
    write_adapter(folder / "second", "llama_patterns")
    admin, caller = Caller(rig, KEY), Caller(rig, "ann")
    assert caller.ask("GetModelInfo").supports_lora
    assert caller.ask("GetServerInfo").max_loras == 2
    loaded = admin.ask("LoadLora", lora_name="second", source_path="second").adapter
    assert caller.ask("ListLoras").adapters[1] == loaded
    np.testing.assert_allclose(logprobs(web, "second"), peft_logprobs("llama_patterns"), atol=2e-4)
    assert rpc_status(caller.generate, model="tuned", lora_name="second") == "INVALID_ARGUMENT"
    assert admin.ask("UnloadLora", lora_name="second").adapter == loaded
    assert rpc_status(caller.generate, lora_name="second") == "NOT_FOUND"


def test_a_name_that_is_used_again_changes_no_running_answer_and_finds_no_old_page(rig, web, admin, folder):
    def cached_and_ids():
        reply = web.ask(GENERATE, body_for(GENERATE, top={"model": "latest"}))
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"][0]["token_ids"]

    write_adapter(folder / "run", seed=1)
    load(admin, "latest", "run").raise_for_status()
    _, old = cached_and_ids()
    assert cached_and_ids() == (32, old)
    rig.hold_after(3)
    stream = web.start(GENERATE, body_for(GENERATE, top={"model": "latest"}))
    wait_until(lambda: rig.held)
    write_adapter(folder / "run")
    assert "load_inplace" in refused(load(admin, "latest", "run"))
    load(admin, "latest", "run", load_inplace=True).raise_for_status()
    rig.release()
    assert streamed_ids(web.finish(stream)) == old
    cached, new = cached_and_ids()
    assert cached == 0
    assert new == web.ids(top=TUNED) != old


def test_a_bad_adapter_is_refused_by_its_cause_and_the_name_keeps_its_old_one(web, admin, folder):
    write_adapter(folder / "good")
    write_adapter(folder / "dora", use_dora=True)
    (write_adapter(folder / "cut") / "adapter_model.safetensors").write_bytes(b"abc")
    before = web.ids(top=TUNED)
    for name, path, cause in [
        ("tuned", "dora", "use_dora"),
        ("tuned", "cut", "adapter_model.safetensors"),
        ("tuned", "good/adapter_config.json", "must be a folder"),
        ("tiny", "good", "the model's own name"),
        ("two\nlines", "good", "cannot be printed"),
        ("", "good", "lora_name"),
    ]:
        assert cause in refused(load(admin, name, path, load_inplace=True))
    assert web.ids(top=TUNED) == before


def test_a_server_refuses_to_start_with_an_adapter_that_has_the_models_name(tunable):
    with pytest.raises(ValueError, match="'tuned', which is the model's own name"):
        Preprocessor(tunable, ServerConfig().chat_settings, ["tiny", "tuned"])


def test_a_key_sees_only_the_adapters_that_its_own_requests_use(rig, web, admin, folder):
    def in_use(web):
        (sample,) = (each for each in web.metrics() if each.name == "vllm:lora_requests_info")
        return sample.labels["running_lora_adapters"], sample.labels["waiting_lora_adapters"]

    write_adapter(folder / "odd")
    load(admin, 'a,"b"', "odd").raise_for_status()
    rig.hold_after(6)
    running = web.start(GENERATE, body_for(GENERATE, top=TUNED))
    wait_until(lambda: rig.held)
    waiting = web.start(GENERATE, body_for(GENERATE, top={"model": 'a,"b"'}))
    wait_until(lambda: in_use(web) == ("tuned", 'a%2C"b"'))
    with Web(rig.url, "bob") as other:
        assert in_use(other) == ("", "")
    rig.release()
    assert streamed_ids(web.finish(running)) == streamed_ids(web.finish(waiting))
