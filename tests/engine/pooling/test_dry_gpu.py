"""What the host does for a GPU, without one: measuring the largest step, and steps with and without graphs."""

from unittest import mock

import pytest

pytest.importorskip("triton")

from smidgen.contracts.messages import Submit
from smidgen.contracts.sampling import SamplingParams
from smidgen.runner import startup
from support import poolers
from support.core import Core
from support.dry_gpu import dry_h100


def test_a_model_that_pools_starts_and_ends_each_request(tmp_path):
    outputs = []
    with dry_h100(), mock.patch.object(startup, "piecewise_tokens_for", return_value=32):
        loop = Core(poolers.write_projected(tmp_path), "cuda", max_step_tokens=100, max_batch_size=4).loop
        for length in (1, 5, 230):
            loop.scheduler.submit(Submit(length, [3] * length, SamplingParams(), 1, frozenset()))
            while not loop.scheduler.is_idle:
                loop.turn(outputs.append)
    assert loop.runner.model.uses_graphs
    # No kernel ran, so a vector may hold anything.
    assert [(*each.pooled, *each.failed) for each in outputs] == [(1,), (5,), (230,)]
