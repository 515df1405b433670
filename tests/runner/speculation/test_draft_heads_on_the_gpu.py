"""EAGLE-3, DFlash and DSpark in CUDA graphs, with the host a step behind."""

import contextlib
import json
from unittest import mock

import pytest

pytest.importorskip("triton")

import triton

from smidgen.model.heads.dflash import DFlash
from smidgen.model.heads.eagle3 import Eagle3
from smidgen.ops import Selector
from smidgen.runner import memory, startup
from smidgen.runner.runner import Runner
from smidgen.runner.speculation.paged_head import _Draw
from smidgen.tools.bench.random_dflash import write_random_dflash
from support.core import Core, prompt_of
from support.draft_heads import DRAFTS, MODEL, WRITTEN, errors_of, noting_logits
from support.dry_gpu import dry_h100, self_tested
from support.models import EXHAUSTIVE, LIMITS, relative_error, write_llama
from support.speculation import mixed_requests, never_waiting, speculating

SMALL = {"speculate": DRAFTS, "max_batch_size": 4, "max_step_tokens": 32}
NAMES = ["eagle3", "eagle3-qwen3", "dflash", "dspark-rnn"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_logits_equal_those_of_speculators_and_come_from_graphs_alone(monkeypatch, name):
    compiled = []
    with noting_logits("cuda") as noted:
        core = speculating(MODEL, WRITTEN / name, device="cuda", dtype="float16", **SMALL)
        monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"]))
        assert max(errors_of(core, noted, name)) < 2 * LIMITS["float16"]
    head = Eagle3 if name.startswith("eagle3") else DFlash
    with (
        mock.patch.multiple(Runner, forward=never_waiting(Runner.forward), sample=never_waiting(Runner.sample)),
        mock.patch.multiple(head, store=mock.DEFAULT, draft=mock.DEFAULT) as launched,
    ):
        core.run([(prompt_of(9, seed), {"max_tokens": 20, "temperature": 1.0, "seed": seed}) for seed in range(3)])
    assert not any(method.called for method in launched.values())
    assert compiled == core.ready.fallbacks == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["eagle3", "dspark"])
def test_answers_are_unchanged_in_float32(name):
    requests = mixed_requests(is_biased=False, max_tokens=22)
    core = speculating(MODEL, WRITTEN / name, device="cuda", dtype="float32", **SMALL)
    plain = Core(MODEL, "cuda", dtype="float32", **SMALL | {"speculate": 0})
    assert [answer.tokens for answer in core.run(requests)] == [answer.tokens for answer in plain.run(requests)]
    assert core.stats().accepted_tokens


@pytest.mark.gpu
def test_a_block_of_real_heads_in_half_precision_equals_the_cpus(tmp_path):
    """Heads of 128 take other attention kernels than the tiny ones do."""
    write_llama(tmp_path)
    write_random_dflash(tmp_path / "head", json.loads((tmp_path / "config.json").read_text()), block=8)
    found = []
    on_references = mock.patch.object(Selector, "fast", return_value=None)
    for device, dtype, kernels in (("cuda", "float16", contextlib.nullcontext()), ("cpu", "float32", on_references)):
        with noting_logits(device) as noted, kernels:
            core = speculating(tmp_path, tmp_path / "head", device=device, dtype=dtype, **SMALL)
            noted.clear()
            core.generate(prompt_of(300), max_tokens=24, logit_bias={97: 100})
        found.append(noted)
    assert len(found[1]) > 40 and found[0].keys() == found[1].keys()
    assert max(relative_error(found[0][key], expected) for key, expected in found[1].items()) < 2 * LIMITS["float16"]


@pytest.mark.skipif(not EXHAUSTIVE, reason="it takes seconds, and a GPU shows more")
@pytest.mark.parametrize("name", NAMES)
def test_without_a_gpu_that_its_graphs_need_no_host_and_no_variant_that_a_self_test_missed(name):
    draw = _Draw.__call__
    head = Eagle3 if name.startswith("eagle3") else DFlash
    with (
        dry_h100() as variants,
        self_tested(variants) as tested,
        mock.patch.object(startup, "time_steps", return_value=None),
        mock.patch.object(memory, "_run"),  # tokens that no kernel has drawn must not be looked up
        mock.patch.object(_Draw, "__call__", lambda *arguments: draw(*arguments).zero_()),
        mock.patch.object(head, "draft", autospec=True, side_effect=head.draft) as passes,
    ):
        Core(MODEL, "cuda", draft_model=WRITTEN / name, quantization="int4", **SMALL)
    assert passes.called and variants - tested == set()
