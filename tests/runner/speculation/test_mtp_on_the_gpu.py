"""An MTP head in CUDA graphs, with the host a step behind."""

from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import triton

from smidgen.model.mtp import MtpHead
from smidgen.runner import memory, startup
from smidgen.runner.runner import Runner
from support.core import Core, prompt_of
from support.dry_gpu import dry_h100, self_tested
from support.families import COMMON, CONFIGS
from support.models import EXHAUSTIVE, LIMITS
from support.mtp import errors_of, noting_passes, write_with_mtp
from support.speculation import assert_some_accepted, mixed_requests, never_waiting, speculating

REQUESTS = [(prompt_of(length, length), {"max_tokens": 20, "logprobs": 0}) for length in (1, 15, 40, 140, 290)]


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "share"), [("qwen3.5", 0.95), ("deepseek", 0.75)])
def test_the_logits_of_the_head_and_the_model_equal_those_of_transformers(tmp_path, monkeypatch, family, share):
    """All but a few: float16 tips near ties of experts, and moves one of this Qwen's states by 2%, on a CPU too."""
    reference = write_with_mtp(tmp_path, CONFIGS[family])
    compiled = []
    with noting_passes(COMMON["vocab_size"], "cuda") as passes:
        core = speculating(tmp_path, speculate=None, device="cuda", dtype="float16", max_step_tokens=400)
        monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"]))
        passes.clear()
        answers = core.run(REQUESTS)
    texts = [prompt + answer.tokens for (prompt, _), answer in zip(REQUESTS, answers, strict=True)]
    errors = sorted(errors_of(passes[::5], reference, texts))
    assert errors[int(share * len(errors))] < 2 * LIMITS["float16"], errors
    if family == "qwen3.5":  # it has no experts to tip, so not one pass may be wrong
        assert errors[-1] < 0.1
    for (prompt, _), answer, text in zip(REQUESTS, answers, texts, strict=True):
        logprobs = reference.model(torch.tensor([text[:-1]]), use_cache=False).logits[0].log_softmax(1)
        gaps = (logprobs[len(prompt) - 1 :][range(20), answer.tokens] - torch.tensor(answer.logprobs)).abs().tolist()
        assert sorted(gaps)[int(share * (len(gaps) - 1))] < 2e-2
    assert_some_accepted(core.stats())

    with (
        mock.patch.multiple(Runner, forward=never_waiting(Runner.forward), sample=never_waiting(Runner.sample)),
        mock.patch.multiple(MtpHead, store=mock.DEFAULT, draft=mock.DEFAULT) as launched,
    ):
        core.run([(prompt_of(9, seed), {"max_tokens": 20, "temperature": 1.0, "seed": seed}) for seed in range(3)])
    assert not any(method.called for method in launched.values())
    assert compiled == core.ready.fallbacks == []


@pytest.mark.gpu
def test_a_rank_gathers_logits_and_sends_drafts_over_nccl_inside_the_graphs(tmp_path):
    """In a group of one, which still issues its collectives."""
    from smidgen.ranks.distributed_group import DistributedGroup

    write_with_mtp(tmp_path, CONFIGS["qwen3.5"])
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    group = DistributedGroup(torch.device("cuda", 0), 0, 1, store, "nccl")
    keys = {"speculate": None, "device": "cuda", "dtype": "float16", "max_step_tokens": 400}
    cores = [speculating(tmp_path, group=each, **keys) for each in (group, None)]
    with mock.patch.object(MtpHead, "draft", side_effect=AssertionError("no graph ran it")):
        over_nccl, alone = (core.generate(prompt_of(15), max_tokens=40) for core in cores)
    assert over_nccl.tokens == alone.tokens
    assert cores[0].stats().accepted_tokens == cores[1].stats().accepted_tokens > 0


@pytest.mark.gpu
def test_seeded_answers_are_unchanged_in_float32(tmp_path):
    write_with_mtp(tmp_path, CONFIGS["qwen3.5"])
    requests = mixed_requests(is_biased=False, max_tokens=24)
    config = {"device": "cuda", "dtype": "float32", "max_batch_size": 6}
    core = speculating(tmp_path, speculate=None, **config)
    expected = [answer.tokens for answer in Core(tmp_path, speculate=0, **config).run(requests)]
    assert [answer.tokens for answer in core.run(requests)] == expected
    assert_some_accepted(core.stats())


@pytest.mark.skipif(not EXHAUSTIVE, reason="it takes seconds, and a GPU shows more")
@pytest.mark.parametrize("family", ["qwen3.5", "deepseek"])
def test_without_a_gpu_that_its_graphs_need_no_host_and_no_variant_that_a_self_test_missed(tmp_path, family):
    write_with_mtp(tmp_path, CONFIGS[family])
    with (
        dry_h100() as variants,
        self_tested(variants) as tested,
        mock.patch.object(startup, "time_steps", return_value=None),
        mock.patch.object(memory, "_run"),  # tokens that no kernel has drawn must not be looked up
        mock.patch.object(MtpHead, "draft", autospec=True, side_effect=MtpHead.draft) as passes,
    ):
        Core(tmp_path, "cuda", quantization="int4", max_step_tokens=32, max_batch_size=2)
    assert passes.called and variants - tested == set()
