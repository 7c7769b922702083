"""Images through each of the server's ways in. The oracle is transformers, on a tiny Qwen3.5."""

import base64
import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jax_engine.media import cropping
from jax_engine.media.fetching import MediaReader
from jax_engine.serve import cost
from jax_engine.serve.generated import vllm_engine_pb2 as engine_pb
from tests import vision
from tests.compilation import no_compilation
from tests.media.hosts import web_host
from tests.serve import pictures
from tests.serve.grpc.clients import Caller
from tests.serve.http.web import CHAT, GENERATE, Web, body_for, error_of
from tests.serve.pictures import GREEDY, answer, asking_about, chat_body, chat_part, counter, data_url, png, url_part
from tests.serve.rig import PATIENCE, completes, request, wait_until

RIGHT = vision.golden("qwen3_5")["prompts"]["two"]
IMAGE_TOKENS = pictures.image_tokens("qwen3_5", "two")
FILES = [png(pixels) for pixels in vision.images("two")]
# The prompt as a gateway tokenises it, with one placeholder for each image.
SHORT_IDS = [id for at, id in enumerate(RIGHT["tokens"]) if not id == vision.IMAGE_TOKEN == RIGHT["tokens"][at - 1]]
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"


@pytest.fixture
def rig(make_rig, qwen):
    return make_rig(qwen)


@pytest.fixture
def web(rig):
    with Web(rig.url) as web:
        yield web


def input_image(pixels):
    return {"type": "input_image", "image_url": data_url(png(pixels)), "detail": "auto"}


def image_block(pixels):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(png(pixels)).decode()}
    return {"type": "image", "source": source}


def url_block(pixels):
    return {"type": "image", "source": {"type": "url", "url": data_url(png(pixels))}}


@pytest.fixture
def submitted(rig, monkeypatch):
    """The requests that reach the engine."""
    requests = []
    submit = rig.instance.engine.submit
    monkeypatch.setattr(rig.instance.engine, "submit", lambda *given: (requests.extend(given[1]), submit(*given)))
    return requests


def seen(request):
    return list(request.prompt), [placed.crop.pixels.tobytes() for placed in request.crops.placed]


def test_each_chat_protocol_gives_transformers_answer(rig, web, submitted):
    chat = web.ask(CHAT, chat_body())
    (choice,) = chat["choices"]
    assert (chat["prompt_token_ids"], choice["token_ids"]) == (RIGHT["tokens"], RIGHT["answer"])
    assert [each["logprob"] for each in choice["logprobs"]["content"]] == pytest.approx(RIGHT["logprobs"], abs=1e-3)
    response = web.ask(RESPONSES, {"input": vision.chat("two", input_image), **GREEDY})
    assert response["output"][0]["content"][0]["text"] == choice["message"]["content"]
    for block in (image_block, url_block):
        message = web.ask(MESSAGES, {"messages": vision.chat("two", block), **GREEDY})
        assert message["content"][0]["text"] == choice["message"]["content"]
    assert list(map(seen, submitted)) == [seen(submitted[0])] * 4


def test_an_image_in_a_tools_result_is_the_same_in_each_protocol(web, submitted):
    pixels = vision.picture(20, 30)
    user = {"role": "user", "content": "Look."}
    text = {"type": "text", "text": "Saved."}
    call = {"id": "a", "type": "function", "function": {"name": "shot", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": [text, chat_part(pixels)]}
    web.ask(CHAT, {"messages": [user, {"role": "assistant", "tool_calls": [call]}, result], **GREEDY})
    output = {"type": "function_call_output", "call_id": "a", "output": [text, input_image(pixels)]}
    web.ask(
        RESPONSES, {"input": [user, {"type": "function_call", "call_id": "a", **call["function"]}, output], **GREEDY}
    )
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "shot", "input": {}}]}
    block = {"type": "tool_result", "tool_use_id": "a", "content": [text, image_block(pixels)]}
    web.ask(MESSAGES, {"messages": [user, use, {"role": "user", "content": [block]}], **GREEDY})
    assert len(submitted[0].crops.placed) == 1
    assert list(map(seen, submitted)) == [seen(submitted[0])] * 3


def test_tokens_are_counted_without_decoding_an_image(web, monkeypatch):
    monkeypatch.setattr(cropping, "cropped", None)
    assert web.ask("/tokenize", {"messages": vision.chat("two", chat_part)})["tokens"] == RIGHT["tokens"]
    counted = web.ask(f"{MESSAGES}/count_tokens", {"messages": vision.chat("two", image_block)})
    assert counted == {"input_tokens": len(RIGHT["tokens"])}


@pytest.mark.parametrize("ids", [SHORT_IDS, RIGHT["tokens"]], ids=["placeholders", "expanded"])
def test_token_ids_with_images_give_the_same_answer(ids, rig, web):
    parts = [{"type": "image_url", "url": data_url(FILES[0])}, url_part(data_url(FILES[1]))]
    assert web.ids(GENERATE, ids, {"content_parts": parts}, **GREEDY) == RIGHT["answer"]
    media = [{"modality": 1, "raw_bytes": FILES[0]}, {"modality": 1, "data_uri": data_url(FILES[1])}]
    reply = Caller(rig).generate(ids, media=media, temperature=0, stopping={"max_new_tokens": vision.NEW_TOKENS})
    assert list(reply.outputs.token_ids) == RIGHT["answer"]
    message = request(ids, **GREEDY)
    message.media_refs.items.extend(engine_pb.MediaRef(modality=1, url=data_url(file)) for file in FILES)
    (complete,) = completes(rig.stub.Generate(message, timeout=PATIENCE))
    assert (complete.prompt_tokens, list(complete.output_ids)) == (len(RIGHT["tokens"]), RIGHT["answer"])


def test_grpc_says_whether_the_model_takes_images(rig, make_rig):
    for server, takes in [(rig, True), (make_rig(), False)]:
        assert server.stub.GetModelInfo(engine_pb.GetModelInfoRequest()).supports_vision == takes
        assert Caller(server).ask("GetModelInfo").supports_multimodal == takes
        info = server.stub.GetServerInfo(engine_pb.GetServerInfoRequest())
        assert (info.mm_processor, info.mm_media_ref_schemes) == (("inprocess", "data") if takes else ("", ""))


def test_a_ready_server_compiles_nothing_for_a_new_size(rig):
    with no_compilation():
        for size in [(5, 5), (9, 70), (200, 31), (23, 29)]:
            answer(rig, asking_about(chat_part(vision.picture(*size))))
    assert counter(rig, "mm_encoded_tokens_total") > 0


def test_tenants_share_no_features_and_count_their_own(make_rig, qwen):
    rig = make_rig(qwen, api_key=("alice", "bob"))
    other_question = chat_body()
    other_question["messages"].insert(0, {"role": "system", "content": "Be brief."})  # No page can hit.

    def counts(key):
        return [counter(rig, f"mm_{name}_total", key) for name in ("cache_queries", "cache_hits", "encoded_tokens")]

    first = answer(rig, chat_body(), "alice")
    answer(rig, other_question, "alice")
    assert answer(rig, chat_body(), "bob") == first
    assert counts("alice") == [2 * IMAGE_TOKENS, IMAGE_TOKENS, IMAGE_TOKENS]
    assert counts("bob") == [IMAGE_TOKENS, 0, IMAGE_TOKENS]
    with Web(rig.url, "alice") as web:
        web.post("/reset_prefix_cache")
    for key in ("alice", "bob"):
        assert answer(rig, chat_body(), key) == first
    assert (counts("alice")[2], counts("bob")[2]) == (2 * IMAGE_TOKENS, IMAGE_TOKENS)


CUT = data_url(FILES[0][:200])  # Its header is whole, so it fails only as it is decoded.
BAD = [
    (CHAT, asking_about(url_part(CUT)), "messages[0].content[0] is a broken image"),
    (CHAT, asking_about(url_part(data_url(b"text"))), "messages[0].content[0] is not a PNG"),
    (CHAT, asking_about({"type": "input_audio", "input_audio": {}}), "audio"),
    (CHAT, asking_about({"type": "video_url", "video_url": {}}), "video"),
    (CHAT, asking_about({"type": "file", "file": {"file_id": "a"}}), "file"),
    (CHAT, asking_about({"type": "image_embeds", "image_embeds": {}}), "embeddings"),
    (CHAT, asking_about({"type": "image_url", "uuid": "a"}), "ec_transfer_params has no handle"),
    (CHAT, asking_about(*[chat_part(vision.picture(30, 30))] * 9), "maximum context length"),
    (
        MESSAGES,
        {"messages": [{"role": "assistant", "content": [url_block(vision.picture(9, 9))]}], **GREEDY},
        "continued",
    ),
    (CHAT, chat_body(mm_processor_kwargs={"max_pixels": 64}), "--mm-processor-kwargs"),
    (RESPONSES, {"input": vision.chat("one", lambda _: {"type": "input_image", "image_url": CUT})}, "input (image 1)"),
    (GENERATE, body_for(GENERATE, SHORT_IDS, {"content_parts": [url_part(CUT)]}), "token_ids must have one"),
    (GENERATE, body_for(GENERATE, top={"content_parts": [{"type": "text"}]}), "content_parts[0] must be"),
]


def test_a_bad_image_fails_alone_and_names_its_place(rig, web):
    rig.hold_after(1)
    with ThreadPoolExecutor() as threads:
        neighbour = threads.submit(answer, rig, chat_body())
        wait_until(lambda: rig.held)
        for path, body, words in BAD:
            response = web.send_json(path, body)
            assert response.status_code == 400
            assert words in response.json()["error"]["message"]
        rig.release()
        assert neighbour.result()[0] == RIGHT["answer"]
    rig.wait_until_empty()


def test_images_count_against_memory_before_they_are_decoded_off_the_event_loop(rig, web, monkeypatch):
    cropped = cropping.cropped
    decodes = []

    def note(*arguments):
        decodes.append((threading.current_thread().name, rig.server.service._memory.total))
        return cropped(*arguments)

    monkeypatch.setattr(cropping, "cropped", note)
    monkeypatch.setattr(rig.instance.images, "_cache_scope", "off")
    body = asking_about(chat_part(vision.picture(24, 24) * 0))
    monkeypatch.setattr("jax_engine.media.reader.PendingImage.held_bytes", 10**6)
    web.ask(CHAT, body)
    ((thread, held),) = decodes
    assert thread.startswith("jax-engine-host")
    assert held > 10**6
    monkeypatch.setattr(cost, "MAX_IMAGES_BYTES", 10**6 - 1)
    assert "send fewer or smaller" in error_of(web.send_json(CHAT, body))["message"]
    assert len(decodes) == 1
    rig.wait_until_empty()


def test_only_an_allowed_host_is_asked_and_a_slow_one_holds_up_nobody(make_rig, qwen):
    with web_host({f"/{index}": file for index, file in enumerate(FILES)}) as host, ThreadPoolExecutor(4) as threads:
        urls = iter(f"{host.url}/{index}" for index in range(2))
        body = chat_body(part=lambda _: url_part(next(urls)))
        with Web(make_rig(qwen).url) as web:
            assert "--allowed-media-domains" in error_of(web.send_json(CHAT, body))["message"]
        assert host.requests == []

        instance = copy.copy(qwen)
        instance.images = copy.copy(qwen.images)
        instance.images.urls = MediaReader([host.domain], seconds=2 * PATIENCE)
        rig = make_rig(instance)
        with Web(rig.url) as web:
            dripping = json.dumps(asking_about(url_part(f"{host.url}/drip")))
            slow = [threads.submit(web.post, CHAT, content=dripping) for _ in range(4)]  # twice a queue's threads
            try:
                wait_until(lambda: len(host.requests) == 4)
                assert answer(rig, body)[0] == RIGHT["answer"]
                assert web.ask("/tokenize", body)["tokens"] == RIGHT["tokens"]
            finally:
                host.closing.set()
            assert [each.result().status_code for each in slow] == [400] * 4
        rig.wait_until_empty()
