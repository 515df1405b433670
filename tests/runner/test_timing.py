"""The costs of prefills, as they are measured at start-up."""

from unittest import mock

import pytest

from smidgen.contracts.config import ModelConfig
from smidgen.contracts.messages import Load
from smidgen.ops import Selector
from smidgen.runner import timing
from smidgen.runner.startup import start_runner
from support.core import Core, prompt_of
from support.draft_heads import MODEL, WRITTEN


def made_up_seconds(runner, step):
    pairs = sum(count * (start + count / 2) for start, count in zip(step.starts, step.counts, strict=True))
    return 0.002 + 1e-3 * len(step.tokens) + 1e-6 * pairs


def test_the_estimates_match_the_device(tiny_llama, monkeypatch):
    monkeypatch.setattr(timing, "_seconds", made_up_seconds)
    costs = Core(tiny_llama, prefill_delay_ms=50).loop.runner.prefill_costs
    assert costs.per_pair == pytest.approx(1e-6)
    assert costs.seconds(50) == pytest.approx(0.066)  # as for 64
    assert costs.seconds(256) == pytest.approx(0.258, rel=0.02)  # beyond the sizes that were timed


@pytest.mark.parametrize("limits", [{}, {"max_context": 2}, {"max_step_tokens": 1}, {"max_batch_size": 1}])
def test_any_limits_can_be_timed(tiny_llama, limits):
    costs = Core(tiny_llama, prefill_delay_ms=50, **limits).loop.runner.prefill_costs
    assert costs.sizes[-1] == limits.get("max_step_tokens", 256) and min(costs.by_size) > 0


@pytest.mark.gpu
@pytest.mark.parametrize("max_step_tokens", [None, 256])
def test_a_gpu_has_a_limit_unless_max_step_tokens_is_set(tiny_llama, max_step_tokens):
    config = ModelConfig(model=tiny_llama, kv_cache_tokens=4096, max_batch_size=4, max_step_tokens=max_step_tokens)
    runner, _ = start_runner(Load(config, tiny_llama), lambda progress: None)
    assert (runner.prefill_costs is None) == bool(max_step_tokens)


def test_the_delay_changes_the_steps_and_not_the_answers(tiny_llama):
    answers, longest_chunks = [], []
    for config in ({}, {"prefill_delay_ms": 1e-6}):
        steps = []
        core = Core(tiny_llama, tell_followers=steps.append, max_step_tokens=128, **config)
        requests = [(prompt_of(128), {"max_tokens": 12}), (prompt_of(100, 1), {"max_tokens": 4})]
        answers.append([answer.tokens for answer in core.run(requests)])
        longest_chunks.append(max(max(step.counts) for step in steps[1:]))
    assert answers[0] == answers[1] and longest_chunks == [100, 31]


def test_a_draft_head_is_timed_and_chunked_with_its_model():
    """As on a GPU by default. The timed steps have several chunks, of which only the last is sampled."""
    limits = {"max_context": 96, "max_step_tokens": 128, "max_batch_size": 4}
    requests = [(prompt_of(5), {"max_tokens": 14}), *[(prompt_of(80, seed), {"max_tokens": 6}) for seed in (1, 2)]]
    with mock.patch.object(Selector, "fast", return_value=None):  # no shape has to be compiled for
        plain = Core(MODEL, **limits)
        core = Core(MODEL, draft_model=WRITTEN / "dflash", always_draft=True, prefill_delay_ms=1e-6, **limits)
    assert [answer.tokens for answer in core.run(requests)] == [answer.tokens for answer in plain.run(requests)]
    assert core.stats().verifications > 0
