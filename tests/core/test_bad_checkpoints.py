"""A checkpoint or setting that we cannot serve truly is refused, with its cause."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from smidgen.errors import CheckpointError, ConfigError, EngineError
from support.core import Core
from support.models import edit_config, edit_tensors, write_gptq_llama, write_llama

Q = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def gptq_original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptq")
    write_gptq_llama(folder, act_order=True)
    return folder


@pytest.fixture
def gptq(gptq_original, tmp_path):
    return shutil.copytree(gptq_original, tmp_path / "model")


def edit_settings(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=settings | changes)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("model.norm.weight", lambda tensor: None, "model.norm.weight is missing"),
        ("lm_head.weight", lambda tensor: None, "lm_head.weight is missing"),
        ("lm_head.weight", lambda tensor: tensor[:200], r"has shape \[200, 256\]; expected \[256, 256\]"),
        ("lm_head.weight", lambda tensor: tensor.to(torch.int8), "is torch.int8; expected torch.float16"),
        ("model.norm.weight", lambda tensor: tensor * torch.nan, "holds NaN"),
        (f"{Q}.scales", lambda tensor: tensor * torch.inf, "scales holds NaN or infinity"),
        (f"{Q}.scales", lambda tensor: tensor[:1], r"qzeros has shape \[2, 32\]; expected \[1, 32\]"),
        (f"{Q}.qweight", lambda tensor: tensor[:24], "3 bits a weight"),
        (f"{Q}.g_idx", lambda tensor: tensor + 1, "names groups 1 to 2; the scales have 0 to 1"),
        (f"{Q}.g_idx", lambda tensor: None, "g_idx is missing, and desc_act"),
    ],
)
def test_a_wrong_tensor(gptq, name, change, cause):
    edit_tensors(gptq, {name: change(load_file(gptq / "model.safetensors")[name].clone())})
    with pytest.raises(CheckpointError, match=cause):
        Core(gptq)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2': Input should be 'llama'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": 1}, r"model.layers.1.input_layernorm.weight has no place"),
        ({"num_key_value_heads": 3}, r"num_key_value_heads \(3\) must divide"),
        ({"attention_bias": True}, "q_proj.bias is missing"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "is 'dynamic'.*'linear', 'llama3' or 'yarn'"),
        ({"rope_scaling": {"type": "llama3", "factor": 2}}, "needs high_freq_factor, low_freq_factor"),
        ({"rope_scaling": {"factor": 4}}, "rope_scaling: factor 4.0 needs a rope_type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
    ],
)
def test_a_wrong_architecture(gptq, changes, cause):
    edit_config(gptq, **changes)
    with pytest.raises(CheckpointError, match=cause):
        Core(gptq)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ({"meta": None}, "AutoGPTQ overwrites those beside a zero point of 0"),
    ],
)
def test_zero_points_are_never_misread(gptq, changes, cause):
    edit_settings(gptq, **changes)
    with pytest.raises(CheckpointError, match=cause):
        Core(gptq)


def test_symmetric_zero_points_with_a_wrong_offset(gptq):
    edit_tensors(gptq, {f"{Q}.qzeros": torch.full((2, 32), 0x88888888).int()})  # v2, in a file that says v1
    edit_settings(gptq, sym=True)
    with pytest.raises(
        CheckpointError, match="zero point 9 throughout when read as gptq, but symmetric weights have 8"
    ):
        Core(gptq)


def test_two_settings_files_that_disagree_on_the_format(gptq):
    (gptq / "quantize_config.json").write_text('{"format": "gptq_v2"}')
    with pytest.raises(CheckpointError, match=r"is gptq in .*config\.json and gptq_v2 in .*quantize_config\.json"):
        Core(gptq)


def test_damaged_files(gptq):
    weights = gptq / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match="not a whole safetensors file"):
        Core(gptq)
    weights.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        Core(gptq)
    weights.rename(gptq / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin, which must be converted"):
        Core(gptq)


def test_a_missing_shard(tmp_path):
    write_llama(tmp_path, max_shard_size="500KB")
    next(tmp_path.glob("model-00002-*")).unlink()
    with pytest.raises(CheckpointError, match=r"model-00002-.* is missing"):
        Core(tmp_path)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quantization": "awq"}, "quantization is awq, but .* is gptq; allowed for it: auto, gptq"),
        ({"quantization": "int8"}, "quantization is int8, but .* is gptq"),
        ({"max_batch_size": 64, "max_step_tokens": 16}, r"max_batch_size \(64\) must be at most max_step_tokens"),
        ({"max_batch_size": 10**9}, "max_batch_size must be .* at most 4096"),
        ({"max_context": 513}, "allows at most 512"),
        ({"max_context": 512, "kv_cache_tokens": 64}, "max_context is 512, but kv_cache_tokens is 64"),
        ({"kv_cache_tokens": 10**12}, "GiB for the KV cache"),
    ],
)
def test_a_config_that_does_not_fit_the_model(gptq_original, config, cause):
    with pytest.raises(ConfigError, match=cause):
        Core(gptq_original, **config)


def test_gptq_is_not_applied_to_a_dense_model(tiny_llama):
    with pytest.raises(ConfigError, match="is unquantized; allowed for it: auto, int8, int4"):
        Core(tiny_llama, quantization="gptq")


def test_too_little_memory(tiny_llama):
    with pytest.raises(EngineError, match="out of memory: memory_fraction"):
        Core(tiny_llama, kv_cache_tokens=None, memory_fraction=1e-6)


def test_a_small_cache_cuts_the_context_and_says_so(tiny_llama, caplog):
    assert Core(tiny_llama, kv_cache_tokens=64).ready.max_context == 64
    assert "cut from 512 to 64" in caplog.text
