import pytest

from smidgen import Engine
from support import poolers
from support.models import EXHAUSTIVE
from support.poolers import QUERY, TEXTS, recorded

pytestmark = pytest.mark.skipif(not EXHAUSTIVE, reason="six workers take long to start: run `make test-ranks`")
CONFIG = {"device": "cpu", "disable_kernels": "all", "kv_cache_tokens": 2048, "max_step_tokens": 64}


def test_an_embedder_on_two_replicas_of_two_ranks(tmp_path):
    with Engine(poolers.write_projected(tmp_path), tensor_parallel=2, data_parallel=2, **CONFIG) as engine:
        assert engine.embed(TEXTS) == pytest.approx(recorded("mean"), abs=2e-5)


def test_a_reranker_on_two_ranks(tmp_path):
    with Engine(poolers.write_reranker(tmp_path), tensor_parallel=2, **CONFIG) as engine:
        assert engine.rerank(QUERY, TEXTS) == pytest.approx(recorded("reranker"), abs=2e-5)
