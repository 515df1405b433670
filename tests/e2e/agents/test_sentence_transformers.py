"""sentence-transformers itself. With SMIDGEN_TEST_RECORD=1, this rewrites what the other tests take from it."""

import json
import os

import numpy as np
import pytest
import torch

from smidgen import Engine
from support import poolers
from support.poolers import INSTRUCTION, QUERY, TEXTS, least_cosine
from support.worker_thread import run_workers_in_threads

PAIRS = [(QUERY, text) for text in TEXTS]


@pytest.fixture(scope="module")
def server():
    """None is needed here."""


def its_results(folder):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    embedder = SentenceTransformer(str(poolers.write_embedder(folder / "embedder")), device="cpu")
    results = {"embedder": embedder.encode(TEXTS), "queries": embedder.encode(TEXTS, prompt_name="query")}
    results["32 dimensions"] = embedder.encode(TEXTS, truncate_dim=32, normalize_embeddings=True)
    embedder.max_seq_length = 40
    results["40 tokens"] = embedder.encode(TEXTS[-1:])
    for mode in ("mean", "weightedmean", "cls"):
        model = SentenceTransformer(str(poolers.write_projected(folder / mode, mode)), device="cpu")
        results[mode] = model.encode(TEXTS)

    reranker = CrossEncoder(str(poolers.write_reranker(folder / "reranker")), device="cpu")
    results["reranker"] = reranker.predict(PAIRS)
    results["instructed"] = reranker.predict(PAIRS, prompt=INSTRUCTION)
    reranker.max_seq_length = 400
    results["400 tokens"] = reranker.predict(PAIRS[-1:])

    scorer = CrossEncoder(str(poolers.write_classifier(folder / "scorer", template=None)), device="cpu")
    results["bare pairs"] = scorer.predict(PAIRS)
    results["model card"] = scorer.predict([poolers.as_on_the_model_card(*pair) for pair in PAIRS])
    labelled = poolers.write_classifier(folder / "labels", poolers.LABELS, template=None, appends_end=True)
    results["labels"] = CrossEncoder(str(labelled), device="cpu").predict(
        [(text, "") for text in TEXTS], apply_softmax=True
    )
    return results


def test_the_recorded_results_are_its_own(tmp_path):
    results = its_results(tmp_path)
    if os.environ.get("SMIDGEN_TEST_RECORD"):
        lines = [f'"{name}": {json.dumps(each.astype(float).round(6).tolist())}' for name, each in results.items()]
        poolers.RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name, result in results.items():
        assert result == pytest.approx(poolers.recorded(name), abs=2e-5), name


def test_an_embedder_that_it_saves_with_a_template(tmp_path, monkeypatch):
    from sentence_transformers import SentenceTransformer

    run_workers_in_threads(monkeypatch)
    model = SentenceTransformer(str(poolers.write_causal(tmp_path / "base")), prompts={"query": "Find"}, device="cpu")
    model.save(str(tmp_path / "saved"), create_model_card=False)
    with Engine(tmp_path / "saved", disable_kernels="all", device="cpu") as engine:
        assert engine.pooling.form.uses_template
        assert least_cosine(engine.embed(TEXTS), model.encode(TEXTS)) > 0.9999
        assert least_cosine(engine.embed(TEXTS, prompt_name="query"), model.encode_query(TEXTS)) > 0.9999


@pytest.mark.parametrize("template", [None, poolers.PAIR_TEMPLATE], ids=["bare", "template"])
def test_a_cross_encoder_that_it_saves(tmp_path, monkeypatch, template):
    from sentence_transformers import CrossEncoder

    run_workers_in_threads(monkeypatch)
    base = poolers.write_classifier(tmp_path / "base", template=template)
    prompts = {"prompts": {"task": INSTRUCTION}, "default_prompt_name": "task"}
    model = CrossEncoder(str(base), activation_fn=torch.nn.Identity(), device="cpu", **prompts)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    with Engine(tmp_path / "saved", disable_kernels="all", device="cpu") as engine:
        np.testing.assert_allclose(engine.rerank(QUERY, TEXTS), model.predict(PAIRS), atol=1e-4)
