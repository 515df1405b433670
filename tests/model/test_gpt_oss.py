"""gpt-oss's stacks of experts in each of their forms, and the keys of its real config."""

import json

import pytest
import torch
from safetensors.torch import load_file

from smidgen.errors import CheckpointError, ConfigError
from smidgen.model.config_json import read_spec
from support.core import Core, prompt_of
from support.families import COMMON, CONFIGS, config_of, write_config, write_model
from support.models import LIMITS, edit_config, edit_tensors, relative_error
from support.plans import assert_planned_as_loaded
from support.ranks import on_threads
from support.uploads import UPLOADS

PROMPT = prompt_of(21)
KEYS = CONFIGS["gpt-oss"] | {"hidden_size": 96, "intermediate_size": 160}  # whole blocks of 32
GATE_UP = "model.layers.0.mlp.experts.gate_up_proj"


def assert_equals(model, folder, ranks, **config):
    result = on_threads(folder, ranks, PROMPT, 3, **config)[0]
    expected = model(input_ids=torch.tensor([PROMPT + result.tokens[:-1]]), use_cache=False).logits[0]
    assert relative_error(result.logits, expected[: len(PROMPT)]) < LIMITS["float32"]
    assert result.tokens == expected[-3:].argmax(1).tolist()


def stacks_of(model):
    """Each is [experts, inputs, outputs]."""
    return {name: stack for name, stack in model.named_parameters() if stack.dim() == 3}


def write_mxfp4(folder, **changes):
    """Random blocks. Returns transformers' model, with the weights that its own code makes of them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = write_model(folder, KEYS | changes)
    tensors = {}
    for name, stack in stacks_of(model).items():
        count, inputs, outputs = stack.shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8)
        stack.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        tensors |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    edit_tensors(folder, tensors)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return model


@pytest.mark.parametrize(("width", "ranks"), [(160, 1), (160, 7), (704, 3)])
def test_mxfp4(tmp_path, width, ranks):
    """Seven ranks cut the blocks in two."""
    model = write_mxfp4(tmp_path, intermediate_size=width)
    assert_equals(model, tmp_path, ranks, quantization="mxfp4")


@pytest.mark.parametrize("ranks", [1, 3])
def test_on_an_h100_its_experts_take_one_kernel_and_the_room_that_is_planned(tmp_path, ranks):
    write_mxfp4(tmp_path, intermediate_size=704)
    kernels = assert_planned_as_loaded(tmp_path, "h100", ranks).kernels
    assert kernels["expert_matmul"] == "gluon"
    assert "float_matmul" not in kernels


def test_a_square_down_is_transposed_too(tmp_path):
    """As in the real models, where no shape would show the mistake."""
    assert_equals(write_model(tmp_path, KEYS | {"intermediate_size": 96}), tmp_path, 1)


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("scales", lambda _: None, "gate_up_proj_scales is missing"),
        ("scales", lambda scales: torch.full_like(scales, 255), r"gate_up_proj_scales \(in expert 0\) holds NaN"),
        ("blocks", lambda blocks: blocks.flatten(2), r"has shape \[320, 48\]; expected \[320, 3, 16\]"),
        ("blocks", lambda blocks: blocks[1:], "expected the 5 experts of config.json first"),
        ("bias", lambda _: None, "gate_up_proj_bias is missing"),
    ],
)
def test_damaged_mxfp4_is_refused(tmp_path, part, change, cause):
    write_mxfp4(tmp_path)
    name = f"{GATE_UP}_{part}"
    edit_tensors(tmp_path, {name: change(load_file(tmp_path / "model.safetensors")[name].clone())})
    with pytest.raises(CheckpointError, match=cause):
        on_threads(tmp_path, 1, PROMPT, 1)


def test_mxfp4_is_not_quantized_again(tmp_path):
    write_mxfp4(tmp_path)
    with pytest.raises(ConfigError, match="is mxfp4; allowed for it: auto, mxfp4"):
        Core(tmp_path, quantization="int4")


def test_another_gain_of_the_gate_is_refused(tmp_path):
    write_config(tmp_path, COMMON | KEYS | {"swiglu_alpha": 1.0})
    with pytest.raises(CheckpointError, match=r"swiglu_alpha is 1\.0"):
        read_spec(tmp_path)


@pytest.mark.skipif(not UPLOADS.is_dir(), reason="needs the real configs in ../shared")
def test_the_real_config_with_small_sizes(tmp_path):
    real = json.loads((UPLOADS / "configs" / "openai--gpt-oss-120b" / "config.json").read_text())
    del real["quantization_config"]
    small = {"hidden_size": 64, "intermediate_size": 32, "num_local_experts": 6, "num_hidden_layers": 2}
    small |= {"layer_types": real["layer_types"][:2], "num_attention_heads": 8, "dtype": "float32"}
    keys = real | COMMON | small
    model = write_model(tmp_path, keys)
    as_saved = read_spec(tmp_path)
    write_config(tmp_path, keys)
    assert read_spec(tmp_path) == as_saved
    prompt = prompt_of(140)  # longer than the window
    logits = Core(tmp_path, max_context=256).generate(prompt, max_tokens=1).logits[0]
    assert relative_error(logits, model(input_ids=torch.tensor([prompt])).logits[0, -1]) < LIMITS["float32"]
    assert as_saved.max_context == config_of(real).max_position_embeddings
