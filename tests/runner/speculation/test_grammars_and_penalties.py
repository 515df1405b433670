"""Drafts under grammars and penalties, which both depend on the drafts before a token."""

import functools
import json
import re

import pytest

from smidgen.worker import masking
from support.core import BYTE_EOS, Core, prompt_of
from support.speculation import FEW_TOKENS, assert_same_answers, ruled_requests, speculating


@functools.cache
def plain_answers(folder, is_biased):
    return Core(folder).run(ruled_requests(is_biased))


def test_answers_equal_those_without_drafts(served, draft):
    """With the host a step behind, and too little room."""
    core = speculating(served.folder, draft, kv_cache_tokens=208, max_step_tokens=37)
    expected = plain_answers(served.folder, not draft)
    assert_same_answers(core.run(ruled_requests(not draft)), expected)
    assert json.loads(bytes(expected[0].tokens[:-1]))["colour"] in ("crimson", "cobalt")
    assert expected[2].tokens.index(254) == 17 and expected[2].tokens[-2:] == [253, BYTE_EOS]
    stats = core.stats()
    assert stats.prefix_hit_tokens and stats.preemptions and stats.accepted_tokens > 40


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.1},
        {"presence_penalty": 0.5},
        {"frequency_penalty": 0.1},
        {"structured_outputs": {"regex": "([^ab][^a]){20}"}},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_each_accepts_drafts_and_changes_the_answer(served, settings):
    """The model drafts for itself, and knows neither penalty nor grammar."""
    core, plain = speculating(served.folder, served.folder), Core(served.folder)
    common = {"max_tokens": 40}
    free, expected = plain.run([(prompt_of(9), common), (prompt_of(9), common | settings)])
    assert_same_answers(core.run([(prompt_of(9), common | settings)]), [expected])
    assert expected.tokens != free.tokens
    assert 5 < core.stats().accepted_tokens < core.stats().drafted_tokens


@pytest.mark.parametrize(("lags", "most_steps"), [(False, 7), (True, 8)])
def test_forced_tokens_are_drafts_that_are_all_accepted(served, draft, lags, most_steps):
    text, steps = "abcdefghijklmnopqrstuvwxyz0123", []
    core = speculating(served.folder, draft, lags, tell_followers=steps.append)
    answer = core.generate(prompt_of(5), max_tokens=31, structured_outputs={"choice": [text]})
    assert answer.tokens == [*text.encode(), BYTE_EOS]
    assert len(steps) <= most_steps and core.stats().accepted_tokens >= 23


def test_the_draft_model_catches_up_on_forced_tokens(served):
    """It is the model itself, so it is wrong only where its cache is, or where the grammar overrules it."""
    core, prompt = speculating(served.folder, served.folder), prompt_of(5)
    form = {"grammar": 'start: "abcdefghijklmnopqrstu" <[0-254]>*'}
    core.generate(prompt, max_tokens=21, structured_outputs=form)
    before = core.stats()
    assert len(core.generate(prompt, max_tokens=80, structured_outputs=form).tokens) == 80
    assert core.stats().verifications - 2 * before.verifications <= 13


def test_masks_that_are_made_singly_are_the_same(served, monkeypatch):
    monkeypatch.setattr(masking.Masker, "begin", lambda masker, followers: lambda: masker._singly(followers))
    core = speculating(served.folder, lags=False)
    assert_same_answers(core.run(ruled_requests(True)[:3]), plain_answers(served.folder, True)[:3])


def test_a_dead_end_after_a_draft_is_refused_as_without_drafts(served):
    """After twelve letters no text can satisfy the grammar."""
    request = (list(b"aaaaaaaa"), {"max_tokens": 30, "logit_bias": FEW_TOKENS})
    request[1]["structured_outputs"] = {"grammar": "start: /a{12}/ never\nnever: never"}
    [expected] = Core(served.folder).run([request])
    assert "cannot be followed further" in expected.ending
    assert_same_answers(speculating(served.folder, speculate=7).run([request]), [expected])


@pytest.mark.gpu
def test_on_the_gpu_in_float32(served, draft):
    requests, config = ruled_requests(not draft), {"device": "cuda", "dtype": "float32", "max_batch_size": 7}
    core = speculating(served.folder, draft, **config)
    expected = [answer.tokens for answer in Core(served.folder, **config).run(requests)]
    assert [answer.tokens for answer in core.run(requests)] == expected
    assert core.stats().accepted_tokens > 40


@pytest.mark.gpu
def test_the_host_sees_the_drafts_of_a_step_in_graphs(served):
    """Each pair's second letter depends on its first, so a mask for the wrong draft would break the pattern."""
    core = speculating(served.folder, served.folder, device="cuda", dtype="float16")
    form = {"regex": "([0-9A-Z][ -/:-~]|[a-z][ -`]){40}"}
    settings = {"max_tokens": 81, "temperature": 1.0, "structured_outputs": form}
    for answer in core.run([(prompt_of(9, seed), settings | {"seed": seed}) for seed in range(4)]):
        assert re.fullmatch(form["regex"], bytes(answer.tokens[:-1]).decode())
    assert core.loop.runner.model.uses_graphs and core.stats().accepted_tokens > 10
