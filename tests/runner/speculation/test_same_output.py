"""Whatever is drafted, the tokens are those of plain decoding."""

import functools
import itertools
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from smidgen.contracts.config import ModelConfig
from smidgen.contracts.messages import Load
from smidgen.ops.selector import Selector
from smidgen.runner.startup import start_runner
from smidgen.scheduler import SpeculationPolicy
from support.adapters import write_adapter
from support.core import Core, prompt_of
from support.families import CONFIGS, SHORT_CONTEXT, write_model
from support.models import COMMITTED, write_llama
from support.ranks import ThreadGroup
from support.speculation import (
    FEW_TOKENS,
    assert_same_answers,
    assert_some_accepted,
    mixed_requests,
    ruled_requests,
    speculating,
    write_draft,
)

SCHEDULES = {
    "in step": {"lags": False},
    "lagging": {},
    "preempted and chunked": {"kv_cache_tokens": 160, "max_step_tokens": 23},
    "preempted, in step": {"kv_cache_tokens": 160, "lags": False, "speculate": 15},
}


@functools.cache
def plain_answers(folder, is_biased):
    return Core(folder).run(mixed_requests(is_biased))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_greedy_and_seeded_answers_with_their_logprobs(served, draft, schedule):
    core, expected = speculating(served.folder, draft, **SCHEDULES[schedule]), plain_answers(served.folder, not draft)
    for _ in range(2):
        assert_same_answers(core.run(mixed_requests(not draft)), expected)
    stats = core.stats()
    assert stats.accepted_tokens > 40 and stats.drafted_tokens > 1.2 * stats.accepted_tokens
    assert stats.prefix_hit_tokens and (stats.preemptions > 0) == ("preempted" in schedule)


def test_greedy_equals_transformers_up_to_the_contexts_end(served, draft):
    core, prompt = speculating(served.folder, draft, max_context=96, kv_cache_tokens=96), prompt_of(30)
    bias = {} if draft else FEW_TOKENS
    tokens = core.generate(prompt, max_tokens=66, logit_bias=bias).tokens
    logits = served.model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    logits[:, list(bias)] += 30
    assert tokens == logits.argmax(1).tolist() and len(tokens) == 66
    assert_some_accepted(core.stats())


def test_sampled_continuations_have_the_exact_distribution(served, draft):
    """Pearson's test on all 81 ways to go on for four tokens with top-k 3, against transformers' probabilities."""
    prompt, bias, count = [97, 98, 99, 97, 97, 99, 98], {} if draft else FEW_TOKENS, 1200
    ways, expected = torch.tensor([prompt]), torch.tensor([float(count)])
    for _ in range(4):
        logits = served.model(ways).logits[:, -1]
        logits[:, list(bias)] += 30
        top = logits.topk(3)
        ways = torch.cat((ways.repeat_interleave(3, 0), top.indices.view(-1, 1)), 1)
        expected = (expected[:, None] * (top.values / 1.5).softmax(1)).flatten()

    core = speculating(served.folder, draft, speculate=2, max_batch_size=10)
    settings = {"temperature": 1.5, "top_k": 3, "max_tokens": 4, "logit_bias": bias}
    answers, ways = core.run([(prompt, settings | {"seed": seed}) for seed in range(count)]), ways.tolist()
    seen = torch.bincount(torch.tensor([ways.index(prompt + answer.tokens) for answer in answers]), minlength=81)
    is_rare = expected < 5
    seen, expected = (torch.cat((each[~is_rare], each[is_rare].sum(0, keepdim=True))) for each in (seen, expected))
    statistic, freedom = ((seen - expected) ** 2 / expected.clamp(min=1)).sum(), torch.tensor(len(seen) - 1.0)
    assert freedom > 40 and torch.special.gammaincc(freedom / 2, statistic / 2) > 0.001
    assert_some_accepted(core.stats())


@pytest.mark.parametrize("lags", [False, True])
def test_the_model_as_its_own_draft_model_is_always_right(served, lags):
    """So its cache is whole: after preemption, from the prefix cache, and with a prompt that takes it several steps."""
    core = speculating(served.folder, served.folder, lags, kv_cache_tokens=176, max_step_tokens=31)
    unknown_to_it = {"typical_p", "min_tokens", "repetition_penalty"}
    requests = [each for each in mixed_requests(False) if not unknown_to_it & each[1].keys()]
    core.run(requests * 2)
    stats = core.stats()
    assert stats.accepted_tokens == stats.drafted_tokens > 100
    assert stats.preemptions and stats.prefix_hit_tokens


def test_drafts_that_come_and_go_while_the_host_lags(served, monkeypatch):
    """As when a request backs off and tries again: the draft model then has tokens to catch up on."""
    choose, coin = SpeculationPolicy.choose, random.Random(0)

    def choose_some(*arguments):
        return {each: drafts for each, drafts in choose(*arguments).items() if coin.random() < 0.4}

    monkeypatch.setattr(SpeculationPolicy, "choose", choose_some)
    core = speculating(served.folder, served.folder)
    assert_same_answers(core.run(mixed_requests(False)[:3]), plain_answers(served.folder, False)[:3])
    assert core.stats().accepted_tokens == core.stats().drafted_tokens > 40


def test_a_quantized_draft_model_with_less_padding_and_a_shorter_context(tmp_path):
    write_llama(tmp_path, vocab_size=320, max_position_embeddings=4096)
    core = speculating(tmp_path, COMMITTED / "awq-qwen2-g64")
    context = core.loop.runner.draft_context
    requests = [(prompt_of(context - 12), {"max_tokens": 20, "logit_bias": {300: 4.0}})]
    assert_same_answers(answers := core.run(requests), Core(tmp_path).run(requests))
    assert 300 in answers[0].tokens[:8] and 0 < core.stats().verifications <= 12


def test_adapters_beside_the_bare_model(served, draft, tmp_path):
    write_adapter(served.model, tmp_path, r=4, lora_alpha=1, target_modules=["q_proj", "down_proj", "lm_head"])
    answers = []
    for core in (speculating(served.folder, draft, adapter_api=True), Core(served.folder, adapter_api=True)):
        uses, requests = itertools.cycle([core.load_adapter(tmp_path), None]), mixed_requests(not draft, 24)
        answers.append(core.run([(prompt, settings | {"adapter": next(uses)}) for prompt, settings in requests]))
        assert (core.stats().accepted_tokens > 10) == (len(answers) == 1)
    assert_same_answers(*answers)
    assert answers[0][0].logprobs != pytest.approx(plain_answers(served.folder, not draft)[0].logprobs[:24], abs=1e-3)


def test_longrope_and_a_window(tmp_path, draft):
    model = write_model(tmp_path / "model", CONFIGS["phi3"])
    core = speculating(tmp_path / "model", draft and write_draft(model, tmp_path / "draft", noise=0.002))
    settings = {"max_tokens": 24, "logit_bias": {} if draft else FEW_TOKENS, "logprobs": 1}
    requests = [(prompt_of(SHORT_CONTEXT - before), settings) for before in (19, 12, 6, 1, 0, -1)]
    assert_same_answers(core.run(requests), Core(tmp_path / "model").run(requests))
    assert_some_accepted(core.stats())


def test_two_ranks(served, draft):
    steps, slots, barrier = queue.SimpleQueue(), [None] * 2, threading.Barrier(2, timeout=60)
    config = {"kv_cache_tokens": 4096, "max_batch_size": 16, "speculate": 4}

    def follow():
        load = Load(ModelConfig(model=served.folder, **config), served.folder, draft_folder=draft)
        runner, _ = start_runner(load, lambda _: None, ThreadGroup(1, slots, barrier))
        for step in iter(steps.get, None):
            runner.forward(step)
            runner.sample(step)

    with mock.patch.object(Selector, "fast", return_value=None), ThreadPoolExecutor(1) as pool:
        follower = pool.submit(follow)
        try:
            group = ThreadGroup(0, slots, barrier)
            core = speculating(served.folder, draft, group=group, tell_followers=steps.put, **config)
            answers = core.run(mixed_requests(not draft) + ruled_requests(not draft)[:3])
        finally:
            steps.put(None)
            follower.result()
    ruled = Core(served.folder).run(ruled_requests(not draft)[:3])
    assert_same_answers(answers, plain_answers(served.folder, not draft) + ruled)
    assert_some_accepted(core.stats())
