"""What the host does for a GPU, without one: its launches, and the recording of its graphs."""

from unittest import mock

import pytest

pytest.importorskip("triton")

from smidgen.model.config_json import read_spec
from smidgen.runner import startup
from smidgen_kernels.paging import LONG_PREFILL
from support.core import Core, prompt_of
from support.dry_gpu import dry_h100, self_tested
from support.families import CONFIGS, write_model
from support.models import EXHAUSTIVE

FAMILIES = list(CONFIGS) if EXHAUSTIVE else ["qwen3.5-moe", "gpt-oss", "gemma4-moe", "deepseek", "nemotron3"]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_need_no_host_and_serving_needs_no_variant_that_a_self_test_missed(tmp_path, family):
    write_model(tmp_path, CONFIGS[family])
    longest = min(LONG_PREFILL + 30, read_spec(tmp_path).max_context - 9)
    requests = [(prompt_of(length, length), {"max_tokens": 2 + length % 5}) for length in (3, 70, longest, 1, 20)]
    with (
        dry_h100() as variants,
        self_tested(variants) as tested,
        mock.patch.object(startup, "piecewise_tokens_for", return_value=32),
    ):
        core = Core(
            tmp_path, "cuda", max_step_tokens=400, prefill_delay_ms=1e6, max_batch_size=4, disable_kernels="sample"
        )
        answers = core.run(requests) + core.run(requests[:1])
    assert {answer.ending for answer in answers} == {"length"}
    assert core.loop.runner.model.uses_graphs and core.ready.fallbacks == []
    assert {operation for operation, kernels in core.ready.kernels.items() if "torch" in kernels} == {"sample"}
    assert variants - tested == set()


def test_no_graph_sets_up_the_memory_that_adapters_need_for_few_tiles(tmp_path):
    write_model(tmp_path, CONFIGS["qwen3"])
    with (
        dry_h100(),
        mock.patch.object(startup, "decode_graph_sizes", return_value=[1, 1024]),
        mock.patch.object(startup, "piecewise_tokens_for", return_value=0),
        mock.patch.object(startup, "time_prefills", return_value=None),
    ):
        core = Core(
            tmp_path, "cuda", adapter_api=True, max_batch_size=1024, max_step_tokens=1024, disable_kernels="sample"
        )
    assert core.loop.runner.model.has_decode_graph(1024, is_independent=True)
