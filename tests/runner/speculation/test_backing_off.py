"""What the scheduler drafts, given what steps cost and a model that writes a text which the test has chosen."""

import dataclasses
import logging
import random

import pytest

from smidgen.contracts.cache import CacheLayout
from smidgen.contracts.messages import Submit
from smidgen.contracts.sampling import SamplingParams
from smidgen.contracts.step import StepCosts, StepResult
from smidgen.scheduler import CacheManager, Scheduler, SpeculationPolicy
from support.core import Core
from support.speculation import linear_costs

TEXT = random.Random(0).choices(range(5000), k=400)
EDITED = [*TEXT[:100], 7, 8, *TEXT[103:250], *TEXT[260:]]
FREE = random.Random(1).choices(range(30), k=400)  # it has many short matches, which say nothing


def drafts_by_step(answer, costs, requests=1, lags=False, is_draft_right=None, rows=32):
    """How many drafts each step has verified, and the Stats."""
    cache, speculation = CacheManager(CacheLayout(), 4096), SpeculationPolicy(4, costs)
    scheduler = Scheduler(cache, max_batch_size=rows, max_step_tokens=16384, speculation=speculation)
    whole, accepted, results, counts = TEXT + answer + [0] * 9, {}, [], []
    for index in range(requests):
        scheduler.submit(Submit(index, TEXT, SamplingParams(), len(answer), frozenset()))
    while not scheduler.is_idle:
        step = scheduler.plan()
        if results:
            scheduler.commit(results.pop())
        if not step:
            continue
        result, first = StepResult([]), 0
        for run, count in enumerate(step.drafts.counts if step.drafts else ()):
            start = 1 + step.starts[run] + (accepted[step.rows[run]] if step.drafts.unsettled[run] else 0)
            drawn, drafts = whole[start : start + 1 + count], step.tokens[first + 1 : first + 1 + count]
            rights = [
                is_draft_right(start) if is_draft_right else draft == drawn[at] for at, draft in enumerate(drafts)
            ]
            accepted[step.rows[run]] = [*rights, False].index(False)
            result.accepted.append(accepted[step.rows[run]])
            result.tokens += drawn
            first += 1 + count
        positions = [
            start + ahead for start, count in zip(step.starts, step.counts, strict=True) for ahead in range(count)
        ]
        result.tokens += [whole[positions[place] + 1] for place in step.sampled[first:]]
        counts.append(sum(step.drafts.counts) if step.drafts else 0)
        (results.append if lags else scheduler.commit)(result)
    return counts, scheduler.stats()


@pytest.mark.parametrize("lags", [False, True])
def test_lookup_follows_an_edit(lags):
    counts, stats = drafts_by_step(EDITED, linear_costs(0.2), lags=lags)
    assert len(counts) == len(EDITED) - stats.accepted_tokens < len(EDITED) / 4
    assert stats.accepted_tokens > 0.9 * stats.drafted_tokens == 0.9 * sum(counts)


@pytest.mark.parametrize("lags", [False, True])
def test_lookup_leaves_free_text_alone_and_takes_up_a_copy_after_it(lags):
    counts, _ = drafts_by_step(FREE + TEXT, linear_costs(0.2), lags=lags)
    assert sum(counts[:380]) < 20
    assert len(counts) < len(FREE) + len(TEXT) / 4


def test_cheaper_drafts_are_risked_sooner():
    dear, cheap = (sum(drafts_by_step(FREE[:150], linear_costs(cost))[0]) for cost in (0.2, 0.001))
    assert cheap > dear + 20


def test_no_drafts_where_they_cost_what_they_save_or_the_batch_is_large():
    assert not any(drafts_by_step(EDITED, linear_costs(1))[0])
    assert not any(drafts_by_step(EDITED[:50], linear_costs(0), requests=32)[0])
    assert drafts_by_step(EDITED[:50], linear_costs(0), requests=24)[0][2:12] == [32 - 24] * 10


def test_a_bad_draft_model_is_tried_ever_less_often_until_it_is_right():
    costs, turning_point = linear_costs(0.02, per_pass=0.25, draft_context=4096), len(TEXT) + 800
    counts, _ = drafts_by_step(FREE * 4, costs, is_draft_right=lambda position: position > turning_point)
    tries = [at for at in range(1, 800) if counts[at] and not counts[at - 1]]
    assert 3 <= len(tries) <= 6 and tries[-1] - tries[-2] > 4 * (tries[1] - tries[0])
    assert sum(map(bool, counts[:800])) < 50
    assert counts[-50:-1] == [4] * 49


def head_costs(per_token=0.03, per_pass=0.08, block=0):
    return dataclasses.replace(linear_costs(per_token, per_pass, 4096), has_head=True, draft_block=block)


def wasted(counts, costs):
    """What drafts add to the time of a single request's steps, as a share."""
    passes = [min(count, 1) if costs.draft_block else count for count in counts]
    verifying = sum(costs.by_tokens[1 + count] - 1 for count in counts)
    return (verifying + sum(passes) * costs.by_drafting_rows[1]) / len(counts)


@pytest.mark.parametrize("costs", [head_costs(), head_costs(per_pass=0.3, block=8)])
def test_a_useless_head_costs_little_over_short_requests_and_is_reported_once(costs, caplog):
    counts, _ = drafts_by_step(FREE[:40], costs, requests=60, rows=1, lags=True, is_draft_right=lambda _: False)
    assert 0 < wasted(counts, costs) < 0.015
    [record] = caplog.records
    assert record.levelname == "WARNING" and "Nearly all of the draft head's drafts are rejected" in record.message


def test_a_good_head_drafts_in_nearly_every_step_and_is_not_reported(caplog):
    coin = random.Random(0)
    counts, _ = drafts_by_step(FREE, head_costs(), 5, lags=True, rows=1, is_draft_right=lambda _: coin.random() < 0.6)
    assert sum(map(bool, counts)) > 0.95 * len(counts) and not caplog.records


def test_a_block_costs_one_pass_however_many_drafts_it_gives():
    chain, block = (head_costs(0, per_pass=0.9, block=block) for block in (0, 8))
    assert not any(drafts_by_step(FREE[:50], chain, is_draft_right=bool)[0])
    assert drafts_by_step(FREE[:50], block, is_draft_right=bool)[0][1:9] == [4] * 8


def test_a_draft_model_that_costs_as_much_as_the_model_never_runs():
    assert not any(drafts_by_step(FREE, linear_costs(0, per_pass=1, draft_context=4096), is_draft_right=bool)[0])


@pytest.mark.parametrize(
    ("costs", "said"),
    [
        (linear_costs(0.2), "INFO A step with 4 drafts costs 1.80 plain steps."),
        (linear_costs(0.96), "WARNING A step with 4 drafts costs 4.84 plain steps. That does not pay"),
        (linear_costs(0, 0.7, 4096), "INFO A step with 4 drafts costs 1.00 plain steps, and the draft model 0.70 more"),
        (linear_costs(0, 0.75, 4096), "0.75 more for each. That does not pay, so expect no drafts. Choose a smaller"),
        (StepCosts([1, 1], 0, [0, 0]), "WARNING speculate has no effect: max_step_tokens"),
    ],
)
def test_the_log_warns_exactly_where_no_draft_pays(costs, said, caplog):
    with caplog.at_level(logging.INFO, "smidgen"):
        SpeculationPolicy(4, costs).log_costs()
    [record] = caplog.records
    assert said in f"{record.levelname} {record.message}"
    counts, _ = drafts_by_step(TEXT[:100], costs, is_draft_right=bool)
    assert any(counts) == (record.levelname == "INFO")


def test_steps_are_timed_at_start_up(served, draft, caplog):
    caplog.set_level(logging.INFO, "smidgen")
    costs = Core(served.folder, speculate=3, draft_model=draft, max_batch_size=2).loop.runner.costs
    assert costs.most_tokens == 8 and costs.by_tokens == sorted(costs.by_tokens) and costs.by_tokens[1] > 0
    assert costs.draft_context == (512 if draft else 0) and len(costs.by_drafting_rows) == 9
    assert "A step with 3 drafts costs" in caplog.text
