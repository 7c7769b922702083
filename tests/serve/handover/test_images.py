"""An encoder worker's features reach a language worker, with the requests that vLLM's proxy makes."""

import copy

import pytest
from google.protobuf.json_format import MessageToDict
from safetensors.numpy import save

from jax_engine.serve.config import ServerConfig
from jax_engine.serve.handover import image_holds
from jax_engine.serve.handover.image_pulls import ImagePulls
from tests import vision
from tests.serve.admin.support import KEY, upload
from tests.serve.grpc.clients import Caller
from tests.serve.handover.pair import FOR_PREFILL, SECRET, ask, fallbacks
from tests.serve.http.web import CHAT, Web, error_of
from tests.serve.pictures import answer, asking_about, chat_body, chat_part, counter, image_tokens, png
from tests.serve.rig import wait_until

PRODUCER = {"ec_transfer_config": {"ec_role": "ec_producer"}}
RIGHT = vision.golden("idefics3")["prompts"]["two"]
IMAGE_TOKENS = image_tokens("idefics3", "two")
PARTS = list(map(chat_part, vision.images("two")))
CONNECTOR = "model.connector.modality_projection.proj.weight"


@pytest.fixture
def worker(worker, idefics):
    return lambda *peers, **settings: worker(*peers, **{"like": idefics} | settings)


@pytest.fixture
def encoder(worker):
    return worker(**PRODUCER)


@pytest.fixture
def language(worker, encoder):
    return worker(encoder)


@pytest.fixture
def alone(make_rig, idefics):
    """One worker's answer."""
    tokens, logprobs = answer(make_rig(idefics), chat_body())
    assert tokens == RIGHT["answer"]
    return tokens, logprobs


def encode(encoder, parts=PARTS, key=None):
    return ask(encoder, CHAT, {"messages": [{"role": "user", "content": parts}]}, key)["ec_transfer_params"]


def with_images(handles):
    return chat_body(ec_transfer_params=handles)


def without_images(handles):
    keys = iter(handles)
    return chat_body(part=lambda _: {"type": "image_url", "uuid": next(keys)}, ec_transfer_params=handles)


def changed(handles, **fields):
    return {key: entry | fields for key, entry in handles.items()}


def encoded(server, key=None):
    return counter(server, "mm_encoded_tokens_total", key)


def refusal(server, body, key=None, path=CHAT):
    with Web(server.url, key) as web:
        error = error_of(web.send_json(path, body))
    assert error["code"] == 400
    return error["param"], error["message"]


def assert_falls_back(language, handles, reason, alone, key=None):
    """With its images a request encodes them, and without them it is refused."""
    before = encoded(language, key)
    assert answer(language, with_images(handles), key) == alone
    assert encoded(language, key) - before == IMAGE_TOKENS
    with Web(language.url, key) as web:
        counts = [sample for sample in web.metrics() if sample.name == "vllm:ec_transfer_fallbacks_total"]
    assert reason in [sample.labels["reason"] for sample in counts if sample.value]
    assert refusal(language, without_images(handles), key)[0] == "ec_transfer_params"
    language.wait_until_empty()


def test_the_answer_is_one_workers_with_or_without_the_images(encoder, language, alone, monkeypatch):
    monkeypatch.setattr(image_holds, "PIECE_BYTES", 1001)
    handles = encode(encoder)
    assert answer(language, with_images(handles)) == alone
    assert answer(language, without_images(handles)) == alone
    assert (encoded(encoder), encoder.steps, encoded(language)) == (IMAGE_TOKENS, 0, 0)
    assert counter(language, "ec_transfer_pulled_tokens_total") == 2 * IMAGE_TOKENS
    for server in (encoder, language):
        server.wait_until_empty()


def test_a_repeated_image_has_one_handle_and_a_stream_carries_it(encoder):
    *_, last = ask(encoder, CHAT, asking_about(*PARTS, PARTS[0], stream=True))
    assert [entry["item_indices"] for entry in last["ec_transfer_params"].values()] == [[0, 2], [1]]
    assert encoded(encoder) == IMAGE_TOKENS


def test_handles_of_two_encoders_pass_over_grpc(worker, encoder):
    second = worker(**PRODUCER)
    language = worker(encoder, second)
    handles = {}
    for server, pixels in zip((encoder, second), vision.images("two"), strict=True):
        reply = Caller(server).generate("<image>", media=[{"modality": 1, "raw_bytes": png(pixels)}])
        handles |= MessageToDict(reply.outputs.finish_info.ec_transfer_params)
    reply = Caller(language).generate(
        RIGHT["tokens"],
        media=[{"modality": 1, "uuid": key} for key in handles],
        kv={"ec_transfer_params": handles},
        temperature=0,
        stopping={"max_new_tokens": vision.NEW_TOKENS},
    )
    assert (list(reply.outputs.token_ids), encoded(language)) == (RIGHT["answer"], 0)


@pytest.mark.parametrize("has_encoder", [False, True])
def test_pages_with_images_go_from_prefill_to_decode(has_encoder, worker, encoder, alone):
    prefill = worker(encoder)
    decode = worker(encoder, prefill)
    body = with_images(encode(encoder) if has_encoder else None)
    hold = body | {"kv_transfer_params": FOR_PREFILL, "max_tokens": 1}
    assert answer(decode, body | {"kv_transfer_params": ask(prefill, CHAT, hold)["kv_transfer_params"]}) == alone
    assert counter(decode, "kv_transfer_pulled_tokens_total") == len(RIGHT["tokens"]) // 16 * 16
    assert (encoded(decode), fallbacks(decode)) == (0, {})
    darker = chat_body(part=lambda pixels: chat_part(pixels // 2))  # It has the same tokens.
    pages = ask(prefill, CHAT, hold)["kv_transfer_params"]
    assert answer(decode, darker | {"kv_transfer_params": pages}) == answer(prefill, darker)
    assert fallbacks(decode) == {"mismatch": 1}


def test_a_handle_under_another_images_key_poisons_nothing(encoder, language, alone):
    darker = encode(encoder, [chat_part(pixels // 2) for pixels in vision.images("two")])
    swapped = dict(zip(encode(encoder), darker.values(), strict=True))
    salt = {"cache_salt": "shared"}
    assert answer(language, without_images(swapped) | salt) != alone
    assert answer(language, with_images(swapped) | salt) == alone
    assert answer(language, chat_body() | salt) == alone


def test_a_forged_or_foreign_handle_gives_nothing(worker, alone):
    keys = {"api_key": ("alice", "bob")}
    encoder = worker(**PRODUCER, **keys)
    language = worker(encoder, **keys)
    handles = encode(encoder, key="alice")
    assert_falls_back(language, handles, "unknown_handle", alone, "bob")
    assert_falls_back(language, changed(handles, remote_request_id="0" * 64), "unknown_handle", alone, "alice")
    assert answer(language, without_images(handles), "alice") == alone


def test_a_request_cannot_name_a_peer(worker, language, alone):
    unlisted = worker(**PRODUCER)
    host, port = unlisted.address.split(":")
    handles = changed(encode(unlisted), peer_host=host, peer_port=int(port), remote_host=host, remote_port=int(port))
    assert_falls_back(language, handles, "unknown_peer", alone)
    assert unlisted.server.service.handover.image_holds.awaits_pull


def test_holds_expire_and_are_bounded_for_each_tenant(worker, alone):
    encoder = worker(**PRODUCER, kv_transfer_timeout=0.01)
    handles = encode(encoder)
    wait_until(lambda: counter(encoder, "ec_transfer_held_bytes") == 0)
    assert_falls_back(worker(encoder), handles, "unknown_handle", alone)

    keys = {"api_key": ("alice", "bob")}
    encoder = worker(**PRODUCER, **keys)
    language = worker(encoder, **keys)
    bobs = encode(encoder, key="bob")
    encoder.server.service.handover.image_holds._max_tenant_bytes = counter(encoder, "ec_transfer_held_bytes", "bob")
    old, new = (encode(encoder, key="alice") for _ in range(2))
    assert_falls_back(language, old, "unknown_handle", alone, "alice")
    assert answer(language, without_images(new), "alice") == answer(language, without_images(bobs), "bob") == alone


def test_features_of_other_processor_settings_or_encoder_weights_are_not_taken(worker, idefics, alone):
    other = copy.copy(idefics)
    other.images = copy.copy(idefics.images)
    other.images.processor = copy.copy(idefics.images.processor)
    other.images.processor.offsets = (0, 0, 0)
    encoder = worker(like=other, **PRODUCER)
    assert_falls_back(worker(encoder), encode(encoder), "mismatch", alone)

    encoder = worker(**PRODUCER, admin_key=KEY)
    language = worker(encoder)
    weight = vision.tensors("idefics3")[CONNECTOR]
    before = encode(encoder)
    with Web(encoder.url, KEY) as admin:
        try:
            upload(admin, save({CONNECTOR: -weight})).raise_for_status()
            assert "expired" in refusal(language, without_images(before))[1]
            assert "another model" in refusal(language, without_images(encode(encoder)))[1]
        finally:
            upload(admin, save({CONNECTOR: weight})).raise_for_status()


def test_features_are_dropped_if_the_weights_change_after_their_pull(worker, encoder, alone, monkeypatch):
    language = worker(encoder, admin_key=KEY)
    pull = ImagePulls.pull

    async def pull_and_change(*arguments):
        pulled = await pull(*arguments)
        language.server.service.handover.store.identify()  # as an update does
        return pulled

    monkeypatch.setattr(ImagePulls, "pull", pull_and_change)
    handles = encode(encoder)
    assert (answer(language, with_images(handles)), encoded(language)) == (alone, IMAGE_TOKENS)
    assert "weights changed" in refusal(language, without_images(handles))[1]


@pytest.mark.parametrize("sent", [lambda all: all[:-1], lambda all: all + all[-1:], lambda all: all[1:]])
def test_a_peers_reply_of_the_wrong_size_is_not_used(sent, encoder, language, alone, monkeypatch):
    messages = image_holds.ImageHolds.messages
    monkeypatch.setattr(image_holds.ImageHolds, "messages", lambda *given: sent(list(messages(*given))))
    assert_falls_back(language, encode(encoder), "peer_failed", alone)


def test_malformed_handles_are_refused(encoder, language):
    handles = encode(encoder)
    entry = next(iter(handles.values()))
    bad = [changed(handles, remote_request_id=value) for value in (None, 7, "", "\ud800", "a" * 2000)]
    for params in [*bad, {"a": "b"}, {"ec_items": [{"transfer_id": "a"}]}, handles | {"a third": entry}]:
        assert refusal(language, with_images(params))[0] == "ec_transfer_params"


def test_an_encoder_worker_refuses_what_it_cannot_answer(encoder):
    assert "has no image" in refusal(encoder, asking_about("Hello"))[1]
    assert refusal(encoder, chat_body(kv_transfer_params=FOR_PREFILL))[0] == "kv_transfer_params"
    assert refusal(encoder, with_images(encode(encoder)))[0] == "ec_transfer_params"
    with Web(encoder.url) as web:
        assert "use a route that returns" in web.send_json("/v1/responses", {"input": "Hello"}).text


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (PRODUCER | {"kv_transfer_secret": None}, "needs kv_transfer_secret"),
        ({"ec_transfer_config": {"ec_role": "ec_consumer"}}, "needs kv_transfer_peers"),
        ({"ec_transfer_config": {"ec_role": "ec_both"}}, "ec_both"),
        ({"ec_transfer_config": {"ec_role": "ec_producer", "ec_port": 1}}, "ec_port"),
    ],
)
def test_a_role_that_could_not_work_is_refused(settings, words):
    with pytest.raises(ValueError, match=words):
        ServerConfig(**{"kv_transfer_secret": SECRET} | settings)
