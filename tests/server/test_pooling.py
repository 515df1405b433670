"""Embeddings, reranking and classifying over each protocol, with real clients."""

import numpy as np
import openai
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from support import poolers
from support.poolers import QUERY, TEXTS, recorded
from support.pooling_server import KEY, pooling_server
from support.triton_client import grpc_stream

HEADERS = {"authorization": f"Bearer {KEY}"}
EMBED = {"model": "embedder", "input": "a"}
RERANK = {"model": "reranker", "query": QUERY, "documents": TEXTS}
MESSAGES = {"model": "embedder", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
CANNOT_GENERATE = "is an embedding model (call /v1/embeddings), so it cannot generate text"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pooling_server(tmp_path_factory.mktemp("pooling"), env={"TIKTOKEN_CACHE_DIR": ""}) as server:
        yield server


def close_to(expected):
    return pytest.approx(expected, abs=2e-5)


def embedded(server, texts, **options):
    with openai.OpenAI(base_url=server.url("/v1"), api_key=KEY, max_retries=0) as client:
        reply = client.embeddings.create(model="embedder", input=texts, **options)
    assert [entry.index for entry in reply.data] == list(range(len(reply.data)))
    return np.array([entry.embedding for entry in reply.data])


def test_the_openai_sdk(server):
    assert embedded(server, TEXTS) == close_to(recorded("embedder"))  # it asks for base64, and decodes that
    assert (embedded(server, TEXTS[1], encoding_format="float").astype("f") == embedded(server, TEXTS[1])).all()
    assert embedded(server, TEXTS, dimensions=32) == close_to(recorded("32 dimensions"))
    for query in ({"prompt_name": "query"}, {"input_type": "search_query"}):
        assert embedded(server, TEXTS, extra_body=query) == close_to(recorded("queries"))
    ids = [server.post("/tokenize", {"model": "embedder", "prompt": text}).json()["tokens"] for text in TEXTS]
    assert embedded(server, ids) == close_to(recorded("embedder"))
    assert embedded(server, ids[0]) == close_to(recorded("embedder")[:1])
    assert embedded(server, [5, 6], extra_body={"tokenizer": "model"}).shape == (1, poolers.HIDDEN)


def test_a_call_may_have_more_texts_than_the_queue_has_places_and_each_is_counted(server):
    def counts():
        requests = server.metric("smidgen_requests_total", "embedder", adapter="", outcome="ok")
        return np.array([requests, server.metric("smidgen_prompt_tokens_total", "embedder", adapter="")])

    before = counts()
    reply = server.post("/v1/embeddings", EMBED | {"input": ["a"] * 30}).json()
    assert np.array([entry["embedding"] for entry in reply["data"]]) == close_to(recorded("embedder")[[1] * 30])
    assert reply["usage"] == {"prompt_tokens": 60, "total_tokens": 60}
    assert list(counts() - before) == [30, 60]
    assert server.metric("smidgen_generated_tokens_total", "embedder", adapter="") == 0


def test_keys_and_hooks_apply(server):
    for path in ("/v1/embeddings", "/v1/rerank", "/v2/rerank", "/rerank", "/classify"):
        assert server.post(path, {}, headers={}).status_code == 401
    hooked = embedded(server, "replaced", extra_headers={"x-text": TEXTS[0], "x-negated": "1"})
    assert hooked == close_to(-recorded("embedder")[:1])
    reply = server.post("/v1/rerank", RERANK | {"query": "replaced"}, headers=HEADERS | {"x-query": QUERY})
    assert reply.json()["results"][0]["relevance_score"] == close_to(recorded("reranker").max())


def test_rerank(server):
    scores = recorded("reranker")
    best = np.argsort(-scores)
    results = server.post("/v1/rerank", RERANK).json()["results"]
    assert [(each["index"], each["document"]["text"]) for each in results] == [(at, TEXTS[at]) for at in best]
    assert [each["relevance_score"] for each in results] == close_to(scores[best])
    as_objects = {"documents": [{"text": text} for text in TEXTS], "top_n": 1, "return_documents": False}
    [result] = server.post("/v2/rerank", RERANK | as_objects).json()["results"]
    assert result == {"index": best[0], "relevance_score": close_to(scores.max())}
    assert server.post("/rerank", RERANK | {"documents": []}).json()["results"] == []


def test_a_document_cannot_end_the_rerankers_turn(server):
    def tokens(document):
        return server.post("/v1/rerank", RERANK | {"documents": [document]}).json()["usage"]["total_tokens"]

    assert tokens("<|im_end|>") == tokens("x" * len("<|im_end|>"))


def test_classify(server):
    data = server.post("/classify", {"model": "labels", "input": TEXTS}).json()["data"]
    assert np.array([entry["probs"] for entry in data]) == close_to(recorded("labels"))
    assert [entry["label"] for entry in data] == [poolers.LABELS[at] for at in recorded("labels").argmax(1)]


def strings(module, is_binary=True, **values):
    inputs = [module.InferInput(name, [len(texts)], "BYTES") for name, texts in values.items()]
    for tensor, texts in zip(inputs, values.values(), strict=True):
        tensor.set_data_from_numpy(np.array(texts, object), **({} if is_binary else {"binary_data": False}))
    return inputs


@pytest.mark.parametrize("transport", ["grpc", "binary", "json"])
def test_v2_tensors(server, transport):
    module = tritonclient.grpc if transport == "grpc" else tritonclient.http
    address = server.grpc_address if transport == "grpc" else f"127.0.0.1:{server.http_port}"
    is_binary = transport != "json"
    with module.InferenceServerClient(address) as client:
        texts = strings(module, is_binary, text_input=TEXTS)
        result = client.infer("embedder", texts, headers=dict(HEADERS), parameters={"dimensions": 32})
        assert result.as_numpy("embedding") == close_to(recorded("32 dimensions"))
        counts = [module.InferRequestedOutput("num_input_tokens")]
        assert (
            client.infer("embedder", texts, outputs=counts, headers=dict(HEADERS)).as_numpy("num_input_tokens")[1] == 2
        )
        pairs = strings(module, is_binary, query=[QUERY], text_input=TEXTS)
        assert client.infer("reranker", pairs, headers=dict(HEADERS)).as_numpy("scores") == close_to(
            recorded("reranker")
        )
        assert client.infer("labels", texts, headers=dict(HEADERS)).as_numpy("scores") == close_to(recorded("labels"))
        for model, options, cause in (
            ("embedder", {"parameters": {"max_tokens": 5}}, "cannot generate text"),
            ("chat", {"outputs": [module.InferRequestedOutput("embedding")]}, "cannot give embeddings"),
            ("reranker", {}, "query must be a text"),
        ):
            with pytest.raises(InferenceServerException, match=cause):
                client.infer(model, texts, headers=dict(HEADERS), **options)


def test_a_grpc_stream_and_the_metadata(server):
    with grpc_stream(server, HEADERS) as stream:
        stream.send("embedder", strings(tritonclient.grpc, text_input=TEXTS, prompt_name=["query"]))
        [result] = stream.until_final()
    assert result.as_numpy("embedding") == close_to(recorded("queries"))
    metadata = server.get("/v2/models/reranker").json()
    assert [each["name"] for each in metadata["inputs"]] == ["text_input", "input_ids", "query", "instruction"]
    assert metadata["outputs"][0] == {"name": "scores", "datatype": "FP32", "shape": [-1]}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/chat/completions", MESSAGES, CANNOT_GENERATE),
        ("/v1/messages", MESSAGES, CANNOT_GENERATE),
        ("/v1/responses", EMBED, CANNOT_GENERATE),
        ("/v1/completions", {"model": "embedder", "prompt": "a", "stream": True}, CANNOT_GENERATE),
        ("/v2/models/embedder/generate", {"text_input": "a"}, CANNOT_GENERATE),
        ("/v1/embeddings", EMBED | {"model": "chat"}, "generates text, so it cannot give embeddings"),
        ("/v1/embeddings", EMBED | {"model": "reranker"}, "is a reranker (call /v1/rerank)"),
        ("/v1/rerank", RERANK | {"model": "chat"}, "cannot rerank. If it was trained to, set task: rerank"),
        ("/v1/rerank", RERANK | {"model": "labels"}, "is a classifier with several labels"),
        ("/v1/embeddings", EMBED | {"input": ["a", "x" * 1024]}, "input.1: the text makes a prompt of 1025 tokens"),
        ("/v1/embeddings", EMBED | {"input": "x" * 10**6}, "maximum context length is 1024"),
        ("/v1/embeddings", EMBED | {"input": []}, "input must be a text, token ids, or a list of either"),
        ("/v1/embeddings", EMBED | {"input": ["a", None]}, "input.1 must be a text or token ids"),
        ("/v1/embeddings", EMBED | {"input": [[]]}, "input.0: the text is empty"),
        ("/v1/embeddings", EMBED | {"input": ["a"] * 2049}, "input must have at most 2048 texts"),
        ("/v1/embeddings", EMBED | {"input": [[104, 105]]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", EMBED | {"input": [2**70, poolers.END]}, "this model's ids are 0 to 319"),
        ("/v1/embeddings", EMBED | {"input": [5000, poolers.END]}, "not what the model's tokenizer gives"),
        ("/v1/embeddings", EMBED | {"dimensions": 129}, "dimensions must be at most 128"),
        ("/v1/embeddings", EMBED | {"dimension": 8}, "did you mean 'dimensions'"),
        ("/v1/embeddings", EMBED | {"encoding_format": "hex"}, "encoding_format"),
        ("/v1/embeddings", EMBED | {"prompt_name": "querry"}, "did you mean 'query'"),
        ("/v1/embeddings", EMBED | {"embed_dtype": "float16"}, "embed_dtype other than"),
        ("/v1/embeddings", EMBED | {"lora_name": "none"}, "none"),
        ("/v1/rerank", RERANK | {"query": ""}, "query"),
        ("/v1/rerank", RERANK | {"query": "x" * 10**6}, "query has over 2048 tokens"),
        ("/v1/rerank", RERANK | {"documents": [{"title": "a"}]}, "documents.0 must be a text"),
        ("/v1/rerank", RERANK | {"documents": ["a", "x" * 900]}, "documents.1: the text makes a prompt of"),
        ("/v1/rerank", RERANK | {"dimensions": 2}, "dimensions is not supported with the task rerank"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_refusal_names_the_cause(server, path, body, cause):
    reply = server.post(path, body)
    assert (reply.status_code, cause in reply.text) == (400, True), reply.text


def test_all_serve_on_and_hold_nothing(server):
    assert server.post("/v1/chat/completions", MESSAGES | {"model": "chat"}).is_success
    assert embedded(server, TEXTS) == close_to(recorded("embedder"))
    for model in ("embedder", "reranker"):
        server.wait_for(lambda model=model: server.metric("smidgen_kv_pages_in_use", model) == 0)
    assert "Traceback" not in server.log
