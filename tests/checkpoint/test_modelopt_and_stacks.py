"""Whole models in ModelOpt's layouts, and with quantized stacks of experts, against transformers."""

import re

import pytest
import torch
from safetensors.torch import save_file

from smidgen.checkpoint import Axis, Checkpoint
from smidgen.checkpoint.cache_scales import read_cache_scales
from smidgen.errors import CheckpointError
from smidgen.model.projection import Module, fuse
from support.models import LIMITS, edit_config, edit_tensors, relative_error, write_llama
from support.plans import assert_planned_as_loaded
from support.ranks import on_threads
from support.requantized import requantize, stack_experts, write_modelopt_file

CPU = torch.device("cpu")
PROMPT = list(range(3, 200, 17))
SIZES = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 256}
LAYER = "model.layers.0"
EXPERTS = 3


def write_moe(folder):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    experts = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 160}
    config = Qwen3MoeConfig(vocab_size=256, initializer_range=0.06, **SIZES, **heads, **experts)
    config.save_pretrained(folder)
    torch.manual_seed(0)
    return Qwen3MoeForCausalLM(config).eval().requires_grad_(False)


def assert_served_and_planned(model, folder, ranks):
    expected = model(torch.tensor([PROMPT])).logits[0]
    assert relative_error(on_threads(folder, ranks, PROMPT)[0].logits, expected) < LIMITS["float32"]
    return assert_planned_as_loaded(folder, "h100", ranks)


def read(folder, *modules, outputs=256):
    checkpoint = Checkpoint(folder, "auto", CPU)
    return [checkpoint.stored_weight(f"{LAYER}.{module}", Axis(outputs), Axis(128)) for module in modules]


def test_fp8_with_a_quantized_head_and_input_scales_that_differ(tmp_path):
    # Such modules are not fused, which no header shows. The plan is still exact, at widths that need no padding.
    model = write_llama(tmp_path, num_key_value_heads=4, head_dim=64, **SIZES)
    tensors, _ = requantize(model, tmp_path, {"_proj": "FP8", "lm_head": "FP8"})
    write_modelopt_file(tmp_path, quant_algo="FP8", exclude_modules=["lm_head", "*mlp*"])  # the list is wrong
    assert "fp8_matmul" in assert_served_and_planned(model, tmp_path, 2).kernels
    modules = ("mlp.gate_proj", "mlp.up_proj")
    parts = fuse([Module(weight) for weight in read(tmp_path, *modules)])
    assert [part.weight.input_scale for part in parts] == [tensors[f"{LAYER}.{each}.input_scale"] for each in modules]


@pytest.mark.parametrize("experts", ["W4A16_NVFP4", "FP8"])
def test_mixed_precision_with_experts_whose_scales_all_differ(tmp_path, experts):
    model = write_moe(tmp_path)
    by_word = {"o_proj": "INT8_PB_WO", "self_attn": "FP8", "experts": experts, "lm_head": "W4A16_NVFP4"}
    _, schemes = requantize(model, tmp_path, by_word)
    edit_tensors(tmp_path, {f"{LAYER}.self_attn.{each}_proj.input_scale": torch.tensor(0.03) for each in "qkv"})
    layers = {re.sub(r"(?<=experts).*", "", module): scheme for module, scheme in schemes.items()}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "config_groups": {}}
    settings["quantized_layers"] = {module: {"quant_algo": scheme} for module, scheme in layers.items()}
    edit_config(tmp_path, text_config={"quantization_config": settings})
    plan = assert_served_and_planned(model, tmp_path, 3)
    assert plan.quantization == "modelopt"
    assert ("fp8_" * (experts == "FP8") + "expert_matmul") in plan.kernels  # the experts are stacked for one kernel


def compressed(**weights):
    """A second group would take the experts, if their own were not found by the names that they had unstacked."""
    own = {"targets": [r"re:.*experts\.\d+\.(gate|up|down)_proj$"], "weights": weights}
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"a": own, "b": {"targets": ["Linear"], "weights": {"num_bits": 8}}},
    }


def as_suffix(stack, part):
    return stack if part == "weight" else f"{stack}_{part.removeprefix('weight_')}"


def as_module(stack, part):
    return f"{stack}.{part}"


@pytest.mark.parametrize(
    ("scheme", "settings", "spell", "ranks"),
    [
        ("ct-int4", compressed(num_bits=4, strategy="group", group_size=32), as_suffix, 3),
        ("ct-nvfp4", compressed(num_bits=4, type="float", strategy="tensor_group", group_size=16), as_module, 2),
        ("FP8", {"quant_method": "modelopt", "quant_algo": "FP8"}, as_suffix, 1),
    ],
)
def test_experts_that_are_quantized_while_stacked(tmp_path, scheme, settings, spell, ranks):
    model = write_moe(tmp_path)
    tensors, _ = requantize(model, tmp_path, {"experts": scheme})
    stacked = stack_experts(tensors, EXPERTS, spell)
    save_file(stacked, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config=settings)
    assert {"expert_matmul", "fp8_expert_matmul"} & set(assert_served_and_planned(model, tmp_path, ranks).kernels)

    scales = spell(f"{LAYER}.mlp.experts.down_proj", "weight_scale")
    edit_tensors(tmp_path, {scales: stacked[scales][:2].clone()})
    with pytest.raises(CheckpointError, match=rf"{scales} has shape \[2, .*expected the 3 experts"):
        on_threads(tmp_path, 1, PROMPT)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale_2": None}, "up_proj.weight_scale_2 is missing"),
        ({"weight_scale": None}, "up_proj.weight_scale is missing"),
        ({"weight_scale": torch.ones(256, 8)}, "up_proj.weight_scale is torch.float32; expected torch.float8_e4m3fn"),
        ({"weight": torch.ones(256, 128)}, "up_proj.weight is torch.float32; expected torch.uint8"),
    ],
)
def test_a_module_whose_tensors_do_not_fit_each_other(tmp_path, changes, message):
    requantize(write_llama(tmp_path, **SIZES), tmp_path, {"mlp": "W4A16_NVFP4"})
    write_modelopt_file(tmp_path, quant_algo="NVFP4")
    edit_tensors(tmp_path, {f"{LAYER}.mlp.up_proj.{part}": tensor for part, tensor in changes.items()})
    with pytest.raises(CheckpointError, match=message):
        read(tmp_path, "mlp.up_proj")


def test_cache_scales_beside_dense_weights(tmp_path):
    def cache_scales():
        return read_cache_scales(Checkpoint(tmp_path, "int8", CPU).tensors, {LAYER: 2})[LAYER].tolist()

    write_llama(tmp_path, **SIZES)
    scales = {"k_proj.k_scale": 0.5, "v_proj.v_scale": 0.25}
    edit_tensors(tmp_path, {f"{LAYER}.self_attn.{name}": torch.tensor(scale) for name, scale in scales.items()})
    write_modelopt_file(tmp_path, quant_algo=None, kv_cache_quant_algo="FP8", kv_cache_scheme="FP8")
    assert cache_scales() == [[0.5, 0.5], [0.25, 0.25]]
    write_modelopt_file(tmp_path, quant_algo=None, kv_cache_quant_algo="NVFP4")
    with pytest.raises(CheckpointError, match="kv_cache_quant_algo has scales for NVFP4, not for FP8"):
        cache_scales()
    write_modelopt_file(tmp_path, quant_algo=None, kv_cache_quant_algo="FP8")
    edit_tensors(tmp_path, {f"{LAYER}.self_attn.k_proj.k_bias": torch.ones(2, 32)})
    with pytest.raises(CheckpointError, match="k_bias is not 0"):
        cache_scales()
    on_threads(tmp_path, 1, PROMPT)  # an exact cache needs none of them
