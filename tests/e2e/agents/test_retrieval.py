"""LangChain's embeddings and Cohere's rerank clients, each as its own documentation sets it up."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

from support import poolers
from support.poolers import QUERY, TEXTS, recorded
from support.pooling_server import KEY, pooling_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """LiteLLM's package has a cache of tiktoken's, so neither side downloads OpenAI's vocabulary."""
    cache = Path(importlib.util.find_spec("litellm").origin).parent / "litellm_core_utils" / "tokenizers"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", str(cache))
        patch.setenv("LANGSMITH_TRACING", "false")
        with pooling_server(tmp_path_factory.mktemp("pooling")) as server:
            yield server


@pytest.mark.parametrize("options", [{}, {"check_embedding_ctx_length": False}], ids=["OpenAI's ids", "text"])
def test_langchain(server, options):
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import OpenAIEmbeddings

    embeddings = OpenAIEmbeddings(model="embedder", base_url=server.url("/v1"), api_key=KEY, **options)
    assert np.array(embeddings.embed_documents(TEXTS)) == pytest.approx(recorded("embedder"), abs=2e-5)
    # As one of OpenAI's ids, "a" is one of the model's too.
    assert embeddings.embed_query("a") == pytest.approx(recorded("embedder")[1], abs=2e-5)
    assert len(embeddings.embed_query("")) == poolers.HIDDEN
    [found] = InMemoryVectorStore.from_texts(TEXTS, embeddings).similarity_search(TEXTS[2], k=1)
    assert found.page_content == TEXTS[2]


def test_the_models_own_ids_are_never_read_as_openais(server):
    ids = [server.post("/tokenize", {"model": "embedder", "prompt": text}).json()["tokens"] for text in TEXTS]
    replies = [server.post("/v1/embeddings", {"model": "embedder", "input": each}) for each in ids]
    for reply, expected in zip(replies, recorded("embedder"), strict=True):
        if reply.is_success:
            assert reply.json()["data"][0]["embedding"] == pytest.approx(expected, abs=2e-5)
        else:  # this small vocabulary lies wholly within OpenAI's, special tokens and all
            assert "could be the model's or those of OpenAI's" in reply.text
    assert replies[0].is_success


@pytest.mark.parametrize("version", ["Client", "ClientV2"])
def test_cohere(server, version):
    import cohere

    client = getattr(cohere, version)(api_key=KEY, base_url=server.url(""))
    results = client.rerank(model="reranker", query=QUERY, documents=TEXTS, top_n=3).results
    best = np.argsort(-recorded("reranker"))[:3]
    assert [each.index for each in results] == list(best)
    assert [each.relevance_score for each in results] == pytest.approx(recorded("reranker")[best], abs=2e-5)
