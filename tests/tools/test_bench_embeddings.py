import numpy as np
import pytest

from smidgen import Engine, EngineError
from smidgen.tools.bench import embeddings
from smidgen.tools.bench.embedder_checkpoint import write_embedder
from smidgen.tools.bench.shapes import EmbedderShape
from support.worker_thread import run_workers_in_threads


def test_the_shape_embeds_texts_of_the_wanted_length_as_transformers_does(tmp_path, monkeypatch):
    run_workers_in_threads(monkeypatch)
    write_embedder(tmp_path, EmbedderShape(2, 64, 96, heads=4, kv_heads=2, head_size=32, vocab_size=2000))
    with Engine(tmp_path, device="cpu", disable_kernels="all") as engine:
        texts = embeddings.Texts(engine.tokenizer).some(3, tokens=40)
        served = engine.embed(texts)
        prompts = list(map(engine.tokenizer.encode, texts))
    assert list(map(len, prompts)) == [40] * 3
    expected = embeddings.by_transformers(tmp_path, prompts)
    assert embeddings.least_cosine(served, expected, "transformers") > 0.9999
    with pytest.raises(EngineError, match="differ from those of transformers"):
        embeddings.least_cosine(served, np.roll(expected, 1, axis=0), "transformers")
