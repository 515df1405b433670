"""Keys that several tokens share are read once, in a graph, and the answers stay the same."""

from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from smidgen.runner import attention_plans
from smidgen.runner.attention_plans import AttentionPlanner
from smidgen.runner.graphs.planned import PlannedGraphs
from support.core import Core, prompt_of
from support.dry_gpu import dry_h100
from support.families import CONFIGS, write_model
from support.models import LIMITS, relative_error, write_llama

LIMITS_OF_STEPS = {"kv_cache_tokens": 32768, "max_batch_size": 48, "max_step_tokens": 2048}
WIDE_HEADS = {"num_attention_heads": 8, "head_dim": 128, "max_position_embeddings": 4096}


@pytest.fixture(autouse=True)
def small_models_gain_too(monkeypatch):
    monkeypatch.setattr(attention_plans, "_LEAST_SAVED", 1)
    monkeypatch.setattr(attention_plans, "_SAVED_FOR_PADDING", 0)


def traffic(salt, count=60, longest=2000):
    """Two system prompts, a document after one of them, choices of one prompt, and requests that share nothing."""
    system = prompt_of(longest // 2, -1)
    prefixes = [system, system + prompt_of(longest // 2, -2), prompt_of(longest * 3 // 4, -3), []]
    prompts = [prefixes[index % 4] + prompt_of(1 + 37 * index % 90, index) for index in range(count)]
    prompts[-3:] = [prompts[1]] * 3
    return [(prompt, {"max_tokens": 6 + index % 11, "cache_salt": salt}) for index, prompt in enumerate(prompts)]


def run_noting_spans(core, requests):
    """The answers, and for each step that a planned graph ran, whether it had a prefill, and its spans."""
    with mock.patch.object(PlannedGraphs, "run", autospec=True, side_effect=PlannedGraphs.run) as run:
        answers = core.run(requests)
    steps = [call.args[1:] for call in run.call_args_list]
    return answers, [(batch.decode_tokens < len(batch.tokens), spans) for batch, spans in steps]


def unshared(core, requests):
    with mock.patch.object(AttentionPlanner, "spans", return_value=[]):
        return core.run(requests)


def logits_in_common(answers, others):
    """Up to where an answer's tokens first differ."""
    pairs = []
    for one, other in zip(answers, others, strict=True):
        same = [own == theirs for own, theirs in zip(one.tokens, other.tokens, strict=True)]
        pairs += list(zip(one.logits, other.logits, strict=True))[: [*same, False].index(False) + 1]
    return [torch.stack(side) for side in zip(*pairs, strict=True)]


def distance(answers, others):
    """The mean difference between log-probabilities."""
    one, other = logits_in_common(answers, others)
    return (one.log_softmax(1) - other.log_softmax(1)).abs().mean().item()


@pytest.mark.slow
def test_only_steps_with_shared_keys_or_a_prefill_follow_a_plan(tmp_path):
    write_llama(tmp_path, num_hidden_layers=1)
    with dry_h100():
        core = Core(tmp_path, "cuda", max_batch_size=8, max_step_tokens=128, disable_kernels="sample")
        _, apart = run_noting_spans(core, [(prompt_of(410, seed), {"max_tokens": 9}) for seed in range(4)])
        _, choices = run_noting_spans(core, [(prompt_of(410, 9), {"max_tokens": 9})] * 4)
    assert apart and all(has_prefill and not spans for has_prefill, spans in apart)
    decoding = [spans for has_prefill, spans in choices if not has_prefill]
    assert [[(sorted(tokens), start, end) for tokens, start, end in spans] for spans in decoding] == [
        [([0, 1, 2, 3], 0, 400)]
    ] * 8


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sharing_changes_no_more_than_the_batch_size_does(tmp_path, dtype):
    write_llama(tmp_path, **WIDE_HEADS)
    core = Core(tmp_path, "cuda", dtype=dtype, **LIMITS_OF_STEPS)
    shared, steps = run_noting_spans(core, traffic("shared"))
    assert {has_prefill for has_prefill, spans in steps if len(spans) > 2} == {False, True}
    plain, requests = unshared(core, traffic("plain")), traffic("in fours")
    in_fours = [answer for at in range(0, len(requests), 4) for answer in unshared(core, requests[at : at + 4])]
    by_sharing, by_batch_size = distance(shared, plain), distance(in_fours, plain)
    print(f"{dtype}: {by_sharing:.3g} by sharing, {by_batch_size:.3g} by the batch size")
    assert 0 < by_sharing < 1.2 * by_batch_size  # both are the noise of rounding, so either may be a little larger


@pytest.mark.gpu
@pytest.mark.parametrize("speculate", [0, 4])
def test_answers_equal_transformers(tmp_path, speculate):
    model = write_llama(tmp_path, **WIDE_HEADS).cuda()
    drafting = {"speculate": speculate, "draft_model": tmp_path, "always_draft": True} if speculate else {}
    core, requests = Core(tmp_path, "cuda", dtype="float16", **LIMITS_OF_STEPS, **drafting), traffic("shared", 16)
    answers, steps = run_noting_spans(core, [(prompt, each | {"logprobs": 0}) for prompt, each in requests])
    assert any(spans for _, spans in steps)
    for (prompt, _), answer in zip(requests, answers, strict=True):
        logits = model(torch.tensor([prompt + answer.tokens[:-1]]).cuda()).logits[0, len(prompt) - 1 :]
        expected = logits.log_softmax(1)[range(len(logits)), answer.tokens].cpu()
        assert relative_error(torch.tensor(answer.logprobs), expected) < LIMITS["float16"]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt-oss", "qwen3.5"])
def test_beside_windows_sinks_and_recurrent_layers(tmp_path, family):
    write_model(tmp_path, CONFIGS[family] | {"max_position_embeddings": 4096, "head_dim": 64})
    core = Core(tmp_path, "cuda", dtype="float16", **LIMITS_OF_STEPS)
    shared, steps = run_noting_spans(core, traffic("shared", 40))
    assert any(spans for _, spans in steps) and not any(has_prefill for has_prefill, _ in steps)
    one, other = logits_in_common(shared, unshared(core, traffic("plain", 40)))
    # The median, since rounding may send a token to another expert.
    assert ((one - other).norm(dim=1) / other.norm(dim=1)).median() < LIMITS["float16"]
