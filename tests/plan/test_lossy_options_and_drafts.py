"""What the trades and a draft model do to a plan. test_weights.py holds the trades' weights to the loader's."""

import pytest
import torch

from smidgen import ModelConfig
from smidgen.plan.cards import CARDS
from smidgen.plan.machine import Machine
from smidgen.plan.text import as_lines
from smidgen.plan.together import plan_together
from smidgen.tools.bench.shapes import SHAPES
from support.core import Core
from support.headers import write_hollow_checkpoint
from support.models import COMMITTED, copy_committed, edit_tensors

TRADES = {"kv_cache_dtype": "fp8", "fp8_activations": True, "head_quantization": "int8"}
FOUR_BITS = "ct-llama-w4a16-asym-actorder"


def plan_of(folder, gpu, **keys):
    return plan_together({"only": ModelConfig(model=folder, **keys)}, lambda _: Machine(CARDS.get(gpu)))["only"]


def test_all_trades_on_an_8b(tmp_path):
    folder = write_hollow_checkpoint(tmp_path / "8b", SHAPES["8b"])
    exact, outcome = plan_of(folder, "h100").plan, plan_of(folder, "h100", **TRADES)
    [before], [after], head = exact.ranks, outcome.plan.ranks, 128256 * 4096
    output_scales = 4 * 32 * (6144 + 4096 + 2 * 14336 + 4096)
    screen = head + 128256 * 3 * 4  # which only an exact head has
    assert after.weights == before.weights - screen - head + head // 128 * 4 + output_scales
    assert 2 * after.kv_bytes_per_token == before.kv_bytes_per_token
    assert outcome.plan.kernels.items() - exact.kernels.items() == {("fp8_over_4_bits", "gluon")}
    assert "dense_matmul" not in outcome.plan.kernels
    assert exact.trades == [] and len(outcome.plan.trades) == 3
    assert "trades   the KV cache is FP8, but the checkpoint has no scales" in "\n".join(as_lines(outcome))


@pytest.mark.parametrize(
    ("model", "gpu", "keys", "cause"),
    [
        (FOUR_BITS, "a100", {"kv_cache_dtype": "fp8"}, "kv_cache_dtype: fp8 needs a GPU of compute capability 8.9"),
        (FOUR_BITS, "a10g", {"fp8_activations": True}, "8.9 or later, and a10g has 8.6"),
        (FOUR_BITS, "l4", TRADES | {"dtype": "float32"}, "needs the dtype float16 or bfloat16"),
        (FOUR_BITS, "l4", TRADES | {"fp8_arithmetic": False}, "fp8_arithmetic: false forbids"),
        (FOUR_BITS, "l4", TRADES | {"max_step_tokens": 64}, "but max_step_tokens is 64"),
        ("fp8-qwen3-block", "l4", TRADES, "fp8_activations is for 4-bit layers"),
        (FOUR_BITS, "l4", {"draft_model": "./absent", "speculate": 2}, "draft_model: "),
        (FOUR_BITS, "l4", {"draft_model": COMMITTED / FOUR_BITS, "speculate": 0}, "speculate is 0"),
    ],
)
def test_a_key_that_cannot_take_effect_is_refused(model, gpu, keys, cause):
    outcome = plan_of(COMMITTED / model, gpu, **keys)
    assert outcome.plan is None and cause in str(outcome.error)


@pytest.mark.parametrize("disabled", ["gluon", "fp8_over_4_bits", "int_matmul"])
def test_a_plan_says_when_fp8_activations_have_no_kernel(disabled):
    [said] = plan_of(COMMITTED / FOUR_BITS, "h100", fp8_activations=True, disable_kernels=disabled).plan.trades
    assert "has no effect" in said


def test_the_headers_show_the_cache_scales(tmp_path):
    folder, name = copy_committed(FOUR_BITS, tmp_path), "model.layers.0.self_attn.{}_scale"
    edit_tensors(folder, {name.format("k"): torch.tensor(0.05)})
    assert "no KV cache scale for the values of model.layers.0" in str(plan_of(folder, "l4", **TRADES).error)
    edit_tensors(folder, {name.format("v"): torch.tensor(0.05)})
    assert plan_of(folder, "l4", **TRADES).plan.trades[0] == "the KV cache is FP8, with the checkpoint's scales"


def test_a_draft_model_is_whole_on_the_first_rank_and_makes_no_trade(tiny_llama):
    keys = {"quantization": "int4", "speculate": 2, "disable_kernels": "all"} | TRADES
    draft = {"draft_model": tiny_llama}
    ready, [planned] = Core(tiny_llama, **keys, **draft).ready, plan_of(tiny_llama, "cpu", **keys, **draft).plan.ranks
    assert (planned.weights, planned.kv_bytes_per_token) == (ready.weight_bytes, ready.kv_bytes_per_token)
    alone, drafted = (plan_of(tiny_llama, "h100", tensor_parallel=2, **keys, **each).plan for each in ({}, draft))
    assert drafted.ranks[0].weights - alone.ranks[0].weights == plan_of(tiny_llama, "h100").plan.ranks[0].weights
    assert drafted.ranks[1] == alone.ranks[1]
