"""The plan against the loader with an H100's layouts, on 4-bit layers of each kind at their real widths."""

from unittest import mock

import pytest

from smidgen.checkpoint import reader
from support.families import write_config
from support.models import EXHAUSTIVE
from support.plans import assert_planned_as_loaded
from support.uploads import write_hollow_weights

INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
W4A16 = {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}}}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
TWO_LAYERS = {"num_hidden_layers": 2, "vocab_size": 512, "pad_token_id": 0}  # a large table would hide the layers

# The keys that are left out have the real values.
GEMMA_26B = {"model_type": "gemma4_text", "hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16}
GEMMA_26B |= {"num_key_value_heads": 8, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
GEMMA_26B |= {"enable_moe_block": True, "moe_intermediate_size": 704, "top_k_experts": 8}
GEMMA_26B |= {"hidden_size_per_layer_input": 0, "layer_types": ["sliding_attention", "full_attention"]}
GLM_FLASH = {"model_type": "glm4_moe_lite"}
# Each with its key for the number of experts, that number, and its quantization_config.
MODELS = {
    "gpt-oss-20b": ({"model_type": "gpt_oss"}, "num_local_experts", 32, {"quant_method": "mxfp4"}),
    "gemma-4-26b-int4": (GEMMA_26B, "num_experts", 128, W4A16),
    "gemma-4-26b-nvfp4": (GEMMA_26B, "num_experts", 128, NVFP4),
    "glm-4.7-flash-int4": (GLM_FLASH, "n_routed_experts", 64, W4A16),
    "glm-4.7-flash-nvfp4": (GLM_FLASH, "n_routed_experts", 64, NVFP4),
}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3] if EXHAUSTIVE else [1])
@pytest.mark.parametrize("name", [name for name in MODELS if EXHAUSTIVE or "nvfp4" not in name])
def test_the_plan_has_the_loaders_bytes_and_no_reference_kernel(tmp_path, name, ranks):
    keys, experts_key, experts, settings = MODELS[name]
    few = {experts_key: 2, "num_experts_per_tok": 2, "top_k_experts": 2}
    counts = {experts_key: experts} if EXHAUSTIVE else few
    write_config(tmp_path, keys | TWO_LAYERS | counts | {"quantization_config": settings})
    stored = write_hollow_weights(tmp_path)
    with mock.patch.object(reader, "refuse_zeroed"):
        plan = assert_planned_as_loaded(tmp_path, "h100", ranks)
    growth = sum(rank.weights for rank in plan.ranks) / stored
    print(f"{name} on {ranks}: {growth:.3f} times the size on disk")
    assert plan.kernels["expert_matmul"] == "gluon"
    assert "torch" not in "".join(plan.kernels.values())
    if EXHAUSTIVE:  # among few experts, latent attention's kv_b_proj would weigh too much: it is kept unpacked
        assert 1 <= growth < 1.2
