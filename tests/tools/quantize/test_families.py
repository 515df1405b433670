"""Each scheme on a random model of each family.

gptq and awq run at 8 bits here. Rounding then changes next to nothing, so any step that changes what the model
computes stands out, such as scaling a norm but not every module that reads it.
"""

import json
import re
from itertools import product

import pytest
import torch
from safetensors.torch import load_file

from smidgen.model.families import FAMILIES
from smidgen.tools.quantize.job import SCHEMES
from support.core import Core
from support.families import COMMON, CONFIGS, config_of, write_config, write_model
from support.models import edit_config, edit_tensors, write_byte_tokenizer
from support.mtp import write_with_mtp
from support.quantize_command import quantize

# Widths that 32 divides, and a short context.
SIZES = {"hidden_size": 160, "n_embd": 160, "num_attention_heads": 8, "n_head": 8}
SIZES |= {"num_key_value_heads": 2, "num_kv_heads": 2, "max_position_embeddings": 64, "n_positions": 64}
SIZES |= dict.fromkeys(("intermediate_size", "moe_intermediate_size", "ffn_hidden_size", "n_inner"), 96)
SIZES |= {"shared_expert_intermediate_size": 96, "linear_value_head_dim": 32}
SIZES |= {"mamba_num_heads": 8, "n_groups": 2, "moe_latent_size": 64, "moe_shared_expert_intermediate_size": 96}
LATENT_SIZES = {"num_key_value_heads": 8, "q_lora_rank": 96, "kv_lora_rank": 64}
WITHOUT_AWQ = ("gemma4_text", "gpt_oss", "nemotron_h")
KL_LIMITS = {"gptq": 2e-4, "awq": 2e-4, "fp8": 5e-3}
# A random Gemma 4 is far more sensitive. These are what plain rounding of its weights costs in transformers itself.
GEMMA4_KL_LIMITS = {"gptq": 1.4e-2, "fp8": 4.4e-2}


def resized(family):
    keys = json.loads(json.dumps(CONFIGS[family]).replace('"su"', '"longrope"'))  # which transformers 5.21 cannot read
    sizes = SIZES | (LATENT_SIZES if "kv_lora_rank" in keys else {})
    sizes |= {"hidden_size_per_layer_input": 32} if keys.get("hidden_size_per_layer_input") else {}
    return {key: sizes.get(key, value) for key, value in keys.items()}


def refusal(family, scheme):
    keys = CONFIGS[family]
    if scheme != "fp8" and keys.get("num_kv_shared_layers"):
        return "the keys and values of earlier ones (num_kv_shared_layers); use fp8"
    if scheme == "awq" and keys["model_type"] in WITHOUT_AWQ:
        return f"awq does not know the layers of a {keys['model_type']} model; use gptq or fp8"
    return None


def add_outliers(folder):
    """Some inputs far larger than the rest, as in a real model. Without them, awq would find nothing to scale."""
    tensors = load_file(folder / "model.safetensors")
    norms = [name for name, tensor in tensors.items() if tensor.shape == (160,) and name.endswith("weight")]
    outliers = torch.tensor([2.0] + [0.3] * 15).repeat(10)
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    offset = 1 if FAMILIES[model_type].norm_kind == "rms_plus_one" else 0
    edit_tensors(folder, {name: (offset + tensors[name]) * outliers - offset for name in norms})


def quantized(folder, scheme):
    """The result's tensors and the log, once the result is seen to compute what the original does."""
    flags = [] if scheme == "fp8" else ["--samples=4"]
    status, output = quantize(folder, folder / "out", "--scheme", scheme, *flags, bits=8)
    assert status == 0 and "llmcompressor:" not in output, output
    is_gemma4 = json.loads((folder / "config.json").read_text())["model_type"].startswith("gemma4")
    limit = (GEMMA4_KL_LIMITS if is_gemma4 else KL_LIMITS)[scheme]
    assert 0 < json.loads((folder / "out" / "report.json").read_text())["quality"]["kl_divergence"] < limit
    return load_file(folder / "out" / "model.safetensors"), output


def modules_of(tensors):
    """A Nemotron without experts is saved under the root that transformers has in memory."""
    return {name.rpartition(".")[0].replace("backbone.", "model.") for name in tensors}


def dense_matrices(tensors):
    """The last part of each one's module name."""
    dense = (name for name, tensor in tensors.items() if tensor.dim() > 1 and tensor.dtype == torch.float32)
    return {name.split(".")[-2] for name in dense if name.endswith(".weight")}


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        pytest.param(family, scheme, marks=[] if (family, scheme) == ("mixtral", "awq") else [pytest.mark.long])
        for family in CONFIGS
        for scheme in SCHEMES
        if not refusal(family, scheme)
    ],
)
def test_only_embeddings_the_head_routers_and_gates_stay_dense(tmp_path, family, scheme):
    write_model(tmp_path, resized(family))
    write_config(tmp_path, COMMON | resized(family))  # in the older style, as most uploads are
    add_outliers(tmp_path)
    tensors, _ = quantized(tmp_path, scheme)
    hybrid = {"conv1d", "in_proj_a", "in_proj_b", "in_proj_ba", "shared_expert_gate"}
    tables = {"embed_tokens", "embed_tokens_per_layer", "embeddings", "word_embeddings", "wte", "wpe", "lm_head"}
    assert dense_matrices(tensors) <= tables | {"gate", "router", "proj"} | hybrid  # Gemma 4's is router.proj
    original = modules_of(load_file(tmp_path / "model.safetensors"))
    if any(module.endswith(".experts") for module in original):  # stacks become a module for each expert
        assert {re.sub(r"(?<=experts)\.\d+\.\w+", "", module) for module in modules_of(tensors)} == original
    else:
        assert modules_of(tensors) == original


@pytest.mark.long
@pytest.mark.parametrize(("family", "scheme"), [case for case in product(CONFIGS, SCHEMES) if refusal(*case)])
def test_a_scheme_that_does_not_fit_the_family_is_refused_before_loading(tmp_path, family, scheme):
    write_model(tmp_path, resized(family))
    status, output = quantize(tmp_path, tmp_path / "out", "--scheme", scheme)
    assert status == 1 and refusal(family, scheme) in output
    assert "Loading" not in output


@pytest.mark.long
@pytest.mark.parametrize(
    ("model_type", "family", "vision"),
    [
        ("mistral3", "ministral3", {"model_type": "pixtral", "head_dim": 8}),
        ("mistral3", "mistral", {"model_type": "pixtral", "head_dim": 8}),
        ("gemma4", "gemma4-moe", {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4}),
    ],
)
def test_other_multimodal_models_become_text_models(tmp_path, model_type, family, vision):
    from transformers import AutoModelForImageTextToText

    vision = vision | {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    keys = {"model_type": model_type, "text_config": COMMON | resized(family), "vision_config": vision}
    keys["tie_word_embeddings"] = model_type == "gemma4"
    AutoModelForImageTextToText.from_config(config_of(keys)).save_pretrained(tmp_path)
    write_byte_tokenizer(tmp_path)
    tensors, _ = quantized(tmp_path, "gptq")
    assert all(name.startswith(("model.layers.", "model.embed_tokens.", "model.norm.", "lm_head.")) for name in tensors)


@pytest.mark.long
@pytest.mark.parametrize("scheme", ["gptq", "awq"])
def test_a_matrix_that_no_group_size_fits_stays_dense_with_a_warning(tmp_path, scheme):
    write_model(tmp_path, resized("mistral") | {"intermediate_size": 203})
    tensors, output = quantized(tmp_path, scheme)
    assert dense_matrices(tensors) == {"embed_tokens", "lm_head", "down_proj"}
    assert "model.layers.0.mlp.down_proj, with 203" in output


@pytest.mark.long
@pytest.mark.parametrize("old_names", [True, False])
def test_a_multimodal_gemma_becomes_a_text_model(tmp_path, old_names):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    vision = {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 28, "patch_size": 14}
    config = Gemma3Config(text_config=COMMON | resized("gemma3"), vision_config=vision, mm_tokens_per_image=4)
    Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path, save_original_format=old_names)
    write_byte_tokenizer(tmp_path)
    tensors, _ = quantized(tmp_path, "gptq")
    assert all(name.startswith(("model.layers.", "model.embed_tokens.", "model.norm.")) for name in tensors)


@pytest.mark.long
def test_a_config_that_transformers_cannot_read_is_refused(tmp_path):
    write_model(tmp_path, resized("falcon-7b"))
    edit_config(tmp_path, model_type="RefinedWebModel")
    status, output = quantize(tmp_path, tmp_path / "out", "--scheme", "gptq")
    assert status == 1 and "cannot read config.json" in output and "RefinedWebModel" in output
    assert "Loading" not in output


@pytest.mark.long
@pytest.mark.parametrize("family", ["mixtral", "qwen3-moe"])
def test_experts_that_are_stored_stacked(tmp_path, family):
    write_model(tmp_path, resized(family), save_original_format=False)
    add_outliers(tmp_path)
    assert dense_matrices(quantized(tmp_path, "gptq")[0]) == {"embed_tokens", "lm_head", "gate"}


@pytest.mark.long
@pytest.mark.parametrize("family", ["glm4-moe", "deepseek"])
def test_an_mtp_layer_is_kept_and_drafts(tmp_path, family):
    write_with_mtp(tmp_path, resized(family))
    status, output = quantize(tmp_path, tmp_path / "out", "--scheme", "fp8")
    assert status == 0 and "tensors named model.layers.2.*" in output, output
    head = {name: each for name, each in load_file(tmp_path / "model.safetensors").items() if ".layers.2." in name}
    torch.testing.assert_close(load_file(tmp_path / "out" / "model_mtp.safetensors"), head, atol=0, rtol=0)
    assert Core(tmp_path / "out", max_batch_size=1).loop.runner.most_drafts == 3
