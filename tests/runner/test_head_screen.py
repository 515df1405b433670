"""Which steps the head's screen serves, and that it changes no answer."""

from unittest import mock

import pytest
import torch

from smidgen import ModelConfig
from smidgen.model import loading
from smidgen.ops import SamplingTensors, head
from smidgen.plan.cards import CARDS
from smidgen.plan.machine import Machine
from smidgen.plan.planner import Planner, open_model
from smidgen_kernels.head.reference import contending_logits, screen_of
from support.core import Core, prompt_of
from support.models import write_llama
from support.plans import assert_planned_as_loaded

PROMPT = prompt_of(9)
SCREENED = [{}, {"temperature": 0.7}, {"temperature": 2, "top_k": 20, "top_p": 0.9, "min_p": 0.01}]
PLAIN = [
    {"logprobs": 0},
    {"repetition_penalty": 1.5},
    {"presence_penalty": -1},
    {"logit_bias": {7: 50}},
    {"min_tokens": 2},
    {"structured_outputs": {"regex": "[a-c]{9}"}},
    {"temperature": 1, "top_p": 0.9},
    {"temperature": 1, "min_p": 0.1},
    {"temperature": 1, "top_k": 65},
    {"temperature": 1, "top_k": 5, "typical_p": 0.5},
]


@pytest.fixture(scope="module")
def screened(tiny_llama):
    """With a screen that leaves no token out, and the calls of its kernel."""
    kernel = mock.Mock(wraps=contending_logits)

    def screened_head(selector, whole, **_):
        return head.ScreenedHead(kernel, screen_of(*whole))

    with mock.patch.object(loading, "screened_head", screened_head):
        return Core(tiny_llama), kernel


def screened_steps(screened, *settings):
    core, kernel = screened
    kernel.reset_mock()
    with mock.patch.object(head, "_MOST_SCORED", 99):
        core.run([(PROMPT, {"max_tokens": 2} | each) for each in settings])
    return kernel.call_count


@pytest.mark.parametrize("settings", SCREENED, ids=str)
def test_draws_that_depend_on_few_tokens_are_screened(screened, settings):
    assert screened_steps(screened, {}, settings) == 2


@pytest.mark.parametrize("settings", PLAIN, ids=str)
def test_one_request_that_needs_other_logits_gives_its_step_the_whole_head(screened, settings):
    assert screened_steps(screened, {}, settings) == 0


def test_top_k_is_screened_only_in_small_steps(screened):
    assert [screened_steps(screened, *[{}] * 9, each) for each in SCREENED] == [2, 2, 0]


@pytest.mark.parametrize(("kept", "screened_steps"), [(10, 200), (30, 64)])
def test_it_pauses_where_it_leaves_too_many_tokens_in_doubt(kept, screened_steps):
    kernel = mock.Mock(return_value=torch.zeros(1, 100).masked_fill(torch.arange(100) >= kept, -torch.inf))
    x, matrix = torch.randn(1, 8), torch.randn(100, 8)
    screen = head.ScreenedHead(kernel, screen_of(matrix, None))
    logits = [screen.logits(x, mock.Mock(SamplingTensors)) for _ in range(200)]
    assert kernel.call_count == screened_steps
    assert all(each.equal(x @ matrix.T) for each in logits[screened_steps:])


@pytest.mark.parametrize(("gpu", "ranks", "is_kept"), [("h100", 1, True), ("h100", 2, False), ("a10g", 1, False)])
def test_the_plan_counts_it(tiny_llama, monkeypatch, gpu, ranks, is_kept):
    pytest.importorskip("triton")
    monkeypatch.setattr(head, "FEWEST_WEIGHTS", 0)
    assert ("head_screen" in assert_planned_as_loaded(tiny_llama, gpu, ranks).kernels) == is_kept


def test_a_model_that_is_short_of_memory_goes_without(tiny_llama, monkeypatch):
    def is_kept(**keys):
        config = ModelConfig(model=tiny_llama, **keys)
        return "head_screen" in Planner(config, Machine(CARDS["h100"]), *open_model(tiny_llama, config)).plan().kernels

    monkeypatch.setattr(head, "FEWEST_WEIGHTS", 0)
    assert is_kept(memory_fraction=0.8)
    assert not is_kept(memory_fraction=0.7)
    assert not is_kept(disable_kernels="head_screen")
    monkeypatch.setattr(head, "MOST_LAYER_BYTES", 1000)
    assert not is_kept()


@pytest.mark.gpu
@pytest.mark.parametrize("speculate", [0, 3])
def test_answers_are_those_of_the_whole_head(tmp_path, monkeypatch, speculate):
    monkeypatch.setattr(head, "FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(head, "_MOST_SCORED", 99)
    write_llama(tmp_path, vocab_size=9000)
    core = Core(tmp_path, "cuda", dtype="float16", speculate=speculate, always_draft=True, prefix_cache=False)
    if not core.loop.runner.decoder.screen:
        pytest.skip("needs a Hopper GPU")
    for settings in SCREENED:
        settings = {"max_tokens": 40, "seed": 5} | settings
        screened, plain = (core.generate(PROMPT * 3, **settings, **more) for more in ({}, {"logprobs": 0}))
        assert screened.tokens == plain.tokens
        assert torch.stack(screened.logits).isinf().float().mean() > 0.9
