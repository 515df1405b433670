"""The plan counts an MTP head and its copy of the output matrix, as a GPU's packers lay them out."""

import pytest

from support.families import CONFIGS
from support.mtp import write_with_mtp
from support.plans import assert_planned_as_loaded

pytest.importorskip("triton")


@pytest.mark.parametrize(("family", "quantization", "ranks"), [("qwen3.5", "int4", 2), ("deepseek", "fp8", 1)])
def test_weights_equal_the_loaders(tmp_path, family, quantization, ranks):
    write_with_mtp(tmp_path, CONFIGS[family])
    with_head = assert_planned_as_loaded(tmp_path, "h100", ranks, quantization=quantization)
    without = assert_planned_as_loaded(tmp_path, "h100", ranks, quantization=quantization, speculate=0)
    assert (with_head.draft_head, with_head.most_drafts, without.draft_head) == ("MTP head", 3, None)
    assert all(rank.weights > other.weights for rank, other in zip(with_head.ranks, without.ranks, strict=True))
