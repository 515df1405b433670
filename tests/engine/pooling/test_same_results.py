"""Embeddings and scores are those that sentence-transformers gave for the same files."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from smidgen import EngineError, InvalidRequest
from support import poolers
from support.adapters import write_adapter
from support.models import COMMITTED, EXHAUSTIVE, LIMITS, edit_tensors, tool_written_models
from support.poolers import INSTRUCTION, QUERY, TEXTS, least_cosine, recorded


def close_to(expected):
    return pytest.approx(expected, abs=2e-5)


def sigmoid(scores):
    return 1 / (1 + np.exp(-scores))


def test_an_embedder_alone_in_a_batch_and_from_the_prefix_cache(started, tmp_path):
    engine = started(poolers.write_embedder(tmp_path), prefix_cache=True)
    assert least_cosine([engine.embed(text, cache_salt="alone") for text in TEXTS], recorded("embedder")) > 0.9999
    assert engine.embed(TEXTS) == close_to(recorded("embedder"))
    assert engine.stats().prefix_hit_tokens == 0
    assert engine.embed(TEXTS, prompt_name="query") == close_to(recorded("queries"))
    assert engine.stats().prefix_hit_tokens > 0
    assert engine.embed(TEXTS, dimensions=32) == close_to(recorded("32 dimensions"))
    assert engine.embed(TEXTS[-1:], truncate_prompt_tokens=40) == close_to(recorded("40 tokens"))
    ids = [engine.tokenizer.encode(text) for text in TEXTS]
    assert engine.embed(ids) == close_to(recorded("embedder"))
    assert engine.embed(ids[-1:], truncate_prompt_tokens=40) == close_to(recorded("40 tokens"))
    assert np.linalg.norm(engine.embed("a", use_activation=False)) > 5
    assert engine.stats().pages_in_use == 0


@pytest.mark.parametrize("mode", ["embedder", "mean", "weightedmean", "cls"])
def test_in_small_chunks_and_a_tight_cache(started, tmp_path, mode):
    folder = poolers.write_embedder(tmp_path) if mode == "embedder" else poolers.write_projected(tmp_path, mode)
    engine = started(folder, max_step_tokens=23, max_batch_size=2, kv_cache_tokens=272)
    assert engine.embed(TEXTS * 2) == close_to(np.tile(recorded(mode), (2, 1)))
    assert engine.stats().prefix_hit_tokens == 0


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_reranker_as_it_is_uploaded(started, tmp_path, is_chunked):
    engine = started(poolers.write_reranker(tmp_path), max_step_tokens=61 if is_chunked else 2048)
    assert engine.rerank(QUERY, TEXTS) == close_to(recorded("reranker"))
    assert engine.stats().prefix_hit_tokens > 0
    assert engine.rerank(QUERY, TEXTS[0], use_activation=True) == close_to(sigmoid(recorded("reranker")[0]))
    assert engine.rerank(QUERY, TEXTS, instruction=INSTRUCTION) == close_to(recorded("instructed"))
    assert engine.rerank(QUERY, TEXTS[-1:], truncate_prompt_tokens=400) == close_to(recorded("400 tokens"))
    assert engine.rerank(QUERY, "Ants farm", max_tokens_per_doc=4) == close_to(engine.rerank(QUERY, "Ants"))


def test_a_reranker_as_it_was_first_uploaded(started, tmp_path):
    engine = started(poolers.write_causal(tmp_path), task="rerank")
    assert engine.rerank(QUERY, TEXTS) == close_to(sigmoid(recorded("reranker")))
    assert engine.rerank(QUERY, TEXTS, instruction=INSTRUCTION) == close_to(sigmoid(recorded("instructed")))
    engine = started(tmp_path, task="rerank", score_tokens=["yes", "no"])
    assert engine.rerank(QUERY, TEXTS[:1]) == close_to(sigmoid(-recorded("reranker")[:1]))


def test_sequence_classification_heads(started, tmp_path):
    engine = started(poolers.write_classifier(tmp_path / "qwen"))
    assert engine.rerank(QUERY, TEXTS) == close_to(recorded("model card"))
    assert engine.rerank(*poolers.as_on_the_model_card(QUERY, TEXTS[0])) == close_to(recorded("model card")[0])
    engine = started(poolers.write_classifier(tmp_path / "trained", sentence_transformers={"version": "5.1.0"}))
    assert engine.rerank(QUERY, TEXTS) == close_to(recorded("bare pairs"))
    engine = started(poolers.write_classifier(tmp_path / "labels", poolers.LABELS, appends_end=True))
    assert engine.classify(TEXTS) == close_to(recorded("labels"))


@pytest.mark.parametrize("trained_as", ["AutoModel", "AutoModelForCausalLM"])
def test_an_adapter_that_was_trained_with_or_without_the_head(started, tmp_path, trained_as):
    import transformers

    causal = poolers.write_causal(tmp_path / "causal")
    base = getattr(transformers, trained_as).from_pretrained(causal)
    adapted = write_adapter(base, tmp_path / "lora", task_type=None, r=4, target_modules=["q_proj", "down_proj"])
    bare = trained_as != "AutoModel"  # so the adapter's names are not the checkpoint's
    folder = poolers.write_embedder(tmp_path / "bare") if bare else causal
    engine = started(folder, task="embed", adapters={"own": tmp_path / "lora"})
    ids = engine.tokenizer.encode(TEXTS[0])
    expected = adapted(torch.tensor([ids]), output_hidden_states=True).hidden_states[-1][0, -1].numpy()
    assert engine.embed(TEXTS[0], lora_name="own", use_activation=False) == close_to(expected)
    assert least_cosine(engine.embed(TEXTS[0]), expected) < 0.999


FORMATS = ["autogptq-llama-4b-g128-legacy", "fp8-qwen3-block", "bnb-llama-nf4-dq"]


@pytest.mark.parametrize("name", sorted(tool_written_models()) if EXHAUSTIVE else FORMATS)
def test_a_stored_format_scores_by_the_logits_of_its_writer(started, tmp_path, name):
    source = tool_written_models()[name]
    expected = load_file(source / "expected.safetensors")
    for path in source.iterdir():
        (tmp_path / path.name).symlink_to(path)
    poolers.write_modules(tmp_path, LogitScore={"true_token_id": 200, "false_token_id": 7})
    ids = expected["input_ids"].flatten().tolist()
    logits = expected["logits"].view(len(ids), -1)
    ends = range(1, len(ids), 5)
    scores = started(tmp_path).classify([ids[: end + 1] for end in ends], use_activation=False)
    error = torch.from_numpy(scores[:, 0]) - (logits[ends, 200] - logits[ends, 7])
    assert error.abs().max() < 10 * LIMITS["float32"] * logits.std()


def test_a_quantized_model_that_was_saved_without_its_head(started, tmp_path):
    source = COMMITTED / "ct-llama-w4a16-asym-actorder"
    for path in source.glob("*.json"):
        (tmp_path / path.name).symlink_to(path)
    stored = load_file(source / "model.safetensors")
    bare = {name.removeprefix("model."): tensor for name, tensor in stored.items() if name.startswith("model.")}
    save_file(bare, tmp_path / "model.safetensors")
    expected = load_file(source / "expected.safetensors")
    hidden = started(tmp_path, task="embed").embed(expected["input_ids"].flatten().tolist(), use_activation=False)
    head = stored.get("lm_head.weight", stored["model.embed_tokens.weight"]).float()
    assert least_cosine(head.numpy() @ hidden, expected["logits"].flatten(0, -2)[-1].numpy()) > 0.9999


def test_two_replicas_share_a_calls_texts(started, tmp_path):
    engine = started(poolers.write_embedder(tmp_path), data_parallel=2, kv_cache_tokens=1024)
    assert engine.embed(TEXTS) == close_to(recorded("embedder"))


def test_a_text_is_refused_or_cut_only_on_request(started, tmp_path):
    engine = started(poolers.write_embedder(tmp_path), max_context=32, kv_cache_tokens=32)
    whole = engine.embed("x" * 31)
    for length, count in ((32, "33"), (10**6, "over 64")):
        with pytest.raises(
            InvalidRequest, match=f"^texts.1: the text makes a prompt of {count} tokens, and max_context is 32"
        ):
            engine.embed(["fits", "x" * length])
        assert engine.embed("x" * 31 + "y" * length, truncate_prompt_tokens=-1) == close_to(whole)
        assert engine.embed("y" * length + "x" * 31, truncate_prompt_tokens=32, truncation_side="left") == close_to(
            whole
        )
    with pytest.raises(InvalidRequest, match="max_context is 32"):
        engine.embed("x" * 10**6, truncate_prompt_tokens=50)
    with pytest.raises(InvalidRequest, match="but the prompt has 92 beside the text"):
        engine.embed("x", prompt_name="query", truncate_prompt_tokens=-1)
    assert engine.stats().pages_in_use == 0


def test_a_text_whose_vector_is_no_number_fails_alone(started, tmp_path):
    folder = poolers.write_projected(tmp_path)
    table = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    table[300] = 3e38
    edit_tensors(folder, {"model.embed_tokens.weight": table})
    engine = started(folder, dtype="float16", max_batch_size=1)
    with pytest.raises(EngineError, match="NaN or infinite"):
        engine.embed([5, 300, 6])
    assert least_cosine(engine.embed(TEXTS), recorded("mean")) > 0.999


@pytest.mark.gpu
@pytest.mark.parametrize("step_tokens", [64, 2048])
def test_on_the_gpu(started, tmp_path, step_tokens):
    config = {"device": "cuda", "dtype": "float16", "disable_kernels": (), "strict_kernels": True}
    config |= {"max_step_tokens": step_tokens, "max_batch_size": 16}
    engine = started(poolers.write_embedder(tmp_path / "embedder"), **config)
    assert least_cosine([engine.embed(text) for text in TEXTS], recorded("embedder")) > 0.9999
    assert least_cosine(engine.embed(TEXTS * 20, prompt_name="query"), np.tile(recorded("queries"), (20, 1))) > 0.9999
    assert np.isfinite(engine.embed("")).all()
    engine = started(poolers.write_projected(tmp_path / "mean"), **config)
    assert least_cosine(engine.embed(TEXTS * 20), np.tile(recorded("mean"), (20, 1))) > 0.9999
    engine = started(poolers.write_reranker(tmp_path / "reranker"), **config)
    assert engine.rerank(QUERY, TEXTS * 20) == pytest.approx(np.tile(recorded("reranker"), 20), abs=0.02)
