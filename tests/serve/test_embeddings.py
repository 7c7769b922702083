"""The routes for embeddings and scores give sentence-transformers' values, under the rules of generation."""

import base64
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from jax_engine.core.config import EngineConfig
from jax_engine.serve import cost
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.generated import vllm_engine_pb2 as pb
from jax_engine.serve.server import load_instance
from tests.compilation import no_compilation
from tests.oracle import embedding_cases as cases
from tests.pooled import golden
from tests.serve.http.web import COMPLETIONS, Web, error_of, openai_client
from tests.serve.rig import PATIENCE, Rig, wait_until

EMBEDDINGS = "/v1/embeddings"
CUT = {"truncate_prompt_tokens": -1}
AS_ANN = {"metadata": [("authorization", "Bearer ann")], "timeout": PATIENCE}


def serve(server_loop, folder, name, **settings):
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 70}
    config = EngineConfig(cases.write_tiny(folder, name), kernel_backend="cpu", dtype="float32", **sizes, **settings)
    instance = load_instance(config, ServerConfig())
    instance.engine.close()
    rig = Rig(server_loop, instance, api_key=["ann", "bob"], max_num_queued_reqs=12)
    with Web(rig.url, "ann") as rig.web:
        yield rig
    rig.close()


@pytest.fixture(scope="module")
def embedder(server_loop, tmp_path_factory):
    yield from serve(server_loop, tmp_path_factory.mktemp("bert"), "bert", hf_overrides={"is_matryoshka": True})


@pytest.fixture(scope="module")
def scorer(server_loop, tmp_path_factory):
    yield from serve(server_loop, tmp_path_factory.mktemp("scorer"), "bert_scorer")


def column(items, name):
    return [item[name] for item in items]


def test_the_openai_client_gets_each_texts_vector_whatever_comes_with_it(embedder):
    create = openai_client(embedder.url, "ann").embeddings.create
    with no_compilation():
        reply = create(model="tiny", input=cases.TEXTS, extra_body=CUT)
        short = create(model="tiny", input=cases.TEXTS[0], dimensions=8).data[0].embedding
    vectors = [item.embedding for item in reply.data]
    np.testing.assert_allclose(vectors, golden("bert"), atol=1e-5)
    assert [item.index for item in reply.data] == list(range(len(cases.TEXTS)))
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(cases.golden("bert")["lengths"])
    np.testing.assert_allclose(short, golden("bert")[0, :8] / np.linalg.norm(golden("bert")[0, :8]), atol=1e-5)

    web = embedder.web
    ids = web.ask("/tokenize", {"prompt": cases.TEXTS[0]})["tokens"]
    for path, given in ((EMBEDDINGS, cases.TEXTS[0]), (EMBEDDINGS, ids), ("/invocations", [ids])):
        assert column(web.ask(path, {"input": given})["data"], "embedding") == vectors[:1]
    (packed,) = web.ask(EMBEDDINGS, {"input": ids, "encoding_format": "base64"})["data"]
    assert np.frombuffer(base64.b64decode(packed["embedding"]), "<f4").tolist() == vectors[0]
    for tokenized in ({"input_ids": ids}, {"original_text": cases.TEXTS[0]}):
        message = embedder.stub.Embed(pb.EmbedRequest(tokenized=tokenized), **AS_ANN)
        assert (message.embedding, message.prompt_tokens, message.embedding_dim) == (vectors[0], len(ids), cases.WIDTH)
    assert not embedder.stub.GetModelInfo(pb.GetModelInfoRequest(), **AS_ANN).is_generation


def test_a_cross_encoder_scores_pairs_under_each_of_vllms_names(scorer):
    queries, documents = zip(*cases.PAIRS, strict=True)
    for path, first, second in [
        ("/score", "text_1", "text_2"),
        ("/v1/score", "queries", "documents"),
        ("/invocations", "data_1", "data_2"),
    ]:
        reply = scorer.web.ask(path, {first: queries, second: documents} | CUT)
        np.testing.assert_allclose(column(reply["data"], "score"), golden("bert_scorer"), atol=1e-5)
    query, document = cases.PAIRS[0]
    (result,) = scorer.web.ask("/v1/rerank", {"query": query, "documents": [{"text": document}]})["results"]
    assert result == {"index": 0, "relevance_score": reply["data"][0]["score"], "document": {"text": document}}


def test_an_embedder_ranks_by_cosine(embedder):
    cosines = golden("bert") @ golden("bert")[3]
    best = np.argsort(-cosines).tolist()
    body = {"query": cases.TEXTS[3], "documents": cases.TEXTS} | CUT
    results = embedder.web.ask("/rerank", body)["results"]
    assert column(results, "index") == best
    assert column(results, "document") == [{"text": cases.TEXTS[index]} for index in best]
    np.testing.assert_allclose(column(results, "relevance_score"), cosines[best], atol=1e-5)
    top = embedder.web.ask("/v2/rerank", body | {"top_n": 2, "return_documents": False})["results"]
    assert top == [{"index": each["index"], "relevance_score": each["relevance_score"]} for each in results[:2]]


@pytest.mark.parametrize(
    ("path", "body", "field", "cause"),
    [
        (EMBEDDINGS, {"input": ["a", cases.LONG]}, "input", "item 1: This model's maximum context length is 70"),
        (EMBEDDINGS, {"input": []}, "input", "empty"),
        (EMBEDDINGS, {"input": [[1], [140]]}, "input", "140"),
        (EMBEDDINGS, {"input": ["a"] * 4097}, "input", "4096"),
        (EMBEDDINGS, {"input": "\ud800"}, "input", "input"),
        (EMBEDDINGS, {"input": "a", "dimensions": 37}, "dimensions", "37"),
        (EMBEDDINGS, {"input": "a", "truncate_prompt_tokens": 71}, "truncate_prompt_tokens", "71"),
        (EMBEDDINGS, {"input": "a", "embed_dtype": "float16"}, "embed_dtype", "not supported"),
        (EMBEDDINGS, {"input": "a", "input_type": "query"}, "input_type", "prompt_name"),
        (EMBEDDINGS, {"input": "a", "stream": True}, "stream", "not supported"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"]}, "text_1", "2 texts"),
        ("/score", {"text_1": "a", "queries": "a", "text_2": "c"}, "text_1", "only one"),
        ("/score", {"text_1": "a"}, "documents", "missing"),
        ("/rerank", {"query": "a", "documents": []}, "documents", "empty"),
        ("/rerank", {"query": "a", "documents": ["b"], "max_tokens_per_doc": 5}, "max_tokens_per_doc", "truncate"),
        (COMPLETIONS, {"prompt": "a"}, "model", "does not generate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_call_is_refused_with_its_field_and_cause(embedder, path, body, field, cause):
    error = error_of(embedder.web.send_json(path, body))
    assert (error["code"], error["param"]) == (400, field)
    assert cause in error["message"]
    embedder.wait_until_empty()


def test_a_model_refuses_the_calls_of_another_kind(embedder, scorer):
    assert "cross-encoder" in error_of(scorer.web.send_json(EMBEDDINGS, {"input": "a"}))["message"]
    with pytest.raises(grpc.RpcError, match="does not generate"):
        list(embedder.stub.Generate(pb.GenerateRequest(text="a"), **AS_ANN))


def test_a_calls_memory_is_estimated_before_it_is_tokenised_and_a_query_counts_in_each_pair(scorer, monkeypatch):
    monkeypatch.setattr(cost, "MAX_CALL_BYTES", 50_000)
    scorer.web.ask("/score", {"queries": "a", "documents": ["b"] * 10})
    error = error_of(scorer.web.send_json("/score", {"queries": cases.LONG, "documents": ["b"] * 10}))
    assert "send fewer texts" in error["message"]


def test_texts_fill_only_their_own_keys_queue_and_metrics_and_only_it_can_abort_them(embedder):
    def latencies(web):
        return sum(each.value for each in web.metrics() if each.name == "vllm:e2e_request_latency_seconds_count")

    ann = embedder.web
    abort = "/inference/v1/abort_requests", {"request_ids": ["job"]}
    embedder.hold_after(0)
    with ThreadPoolExecutor() as threads, Web(embedder.url, "bob") as bob:
        try:
            first = threads.submit(ann.send_json, EMBEDDINGS, {"input": [cases.TEXTS[3]] * 12, "request_id": "job"})
            embedder.wait_for_calls(12)
            wait_until(lambda: embedder.held)
            assert ann.send_json(EMBEDDINGS, {"input": "a"}).status_code == 429
            second = threads.submit(bob.ask, EMBEDDINGS, {"input": cases.TEXTS[:2], "request_id": "job"})
            embedder.wait_for_calls(14)
            ann.ask(*abort)
        finally:
            embedder.release()
        assert "aborted" in error_of(first.result())["message"]
        np.testing.assert_allclose(column(second.result()["data"], "embedding"), golden("bert")[:2], atol=1e-5)
        embedder.wait_until_empty()
        assert latencies(bob) == 2
