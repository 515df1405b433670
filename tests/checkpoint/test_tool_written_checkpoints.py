"""Checkpoints from the real quantizers, against transformers on the weights as those tools dequantize them."""

import pytest
import torch
from safetensors.torch import load_file

from smidgen.checkpoint import Axis, Checkpoint
from smidgen.weights import DenseWeight
from support.core import Core
from support.models import (
    COMMITTED,
    LIMITS,
    NEWER,
    NEWER_NAMES,
    TOOL_WRITTEN,
    fp8_arithmetic_limit,
    relative_error,
    tool_written_models,
)
from support.near_ties import near_ties
from support.ranks import on_threads

MODELS = tool_written_models()
FP8_MODELS = sorted(name for name in MODELS if "fp8" in name)


def test_the_larger_set_is_whole():
    if not TOOL_WRITTEN.is_dir():
        pytest.skip("only the committed checkpoints ran: name a folder of more in SMIDGEN_TEST_CHECKPOINTS")
    folders = [path.parent for path in TOOL_WRITTEN.glob("*/expected.safetensors")]
    assert {folder.name for folder in folders if not folder.name.startswith("lora-")} <= MODELS.keys()


@pytest.mark.parametrize("name", sorted(MODELS))
def test_float32_on_the_cpu(name, caplog):
    expected, core = load_file(MODELS[name] / "expected.safetensors"), Core(MODELS[name])
    prompt = expected["input_ids"].tolist()
    assert core.ready.fallbacks == []
    assert {kernel for operation, kernel in core.ready.kernels.items() if "matmul" in operation} == {"numba"}
    assert relative_error(core.prompt_logits(prompt), expected["logits"]) < LIMITS["float32"]
    assert core.generate(prompt, max_tokens=16).tokens == expected["greedy"].tolist()
    assert not [line for line in caplog.records if "checkpoint" in line.name and line.levelname == "WARNING"]


@pytest.mark.skipif(not NEWER.is_dir(), reason="no folder new-checkpoints lies beside SMIDGEN_TEST_CHECKPOINTS")
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", NEWER_NAMES)
def test_the_newer_set_on_several_ranks(name, ranks):
    expected = load_file(MODELS[name] / "expected.safetensors")
    result = on_threads(MODELS[name], ranks, expected["input_ids"].tolist(), 16)[0]
    assert relative_error(result.logits, expected["logits"]) < LIMITS["float32"]
    assert result.tokens == expected["greedy"].tolist()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["ct-llama-w4a16-asym-actorder", "ct-llama-nvfp4a16"])
def test_half_precision_on_the_cpu(name, dtype, caplog):
    expected = load_file(MODELS[name] / "expected.safetensors")
    logits = Core(MODELS[name], dtype=dtype).prompt_logits(expected["input_ids"].tolist())
    assert relative_error(logits, expected["logits"]) < LIMITS[dtype]
    assert "compute in float32 only" in caplog.text


def run_on_fast_kernels(name, dtype, **config):
    """Returns the error, and the operations that were used."""
    expected, core = load_file(MODELS[name] / "expected.safetensors"), Core(MODELS[name], "cuda", dtype=dtype, **config)
    assert core.ready.fallbacks == []
    kernels = {kernel for operation, kernel in core.ready.kernels.items() if operation != "dense_matmul"}
    assert kernels <= {"triton", "gluon", "gluon+triton", "cublas"}
    prompt = expected["input_ids"].tolist()
    logits = core.prompt_logits(prompt).float()
    kept = torch.ones(len(logits), dtype=torch.bool)
    if "expert_route" in core.ready.kernels:
        # Of the worst token in 20, those are left out that rounding can send to another expert.
        worst = (logits - expected["logits"]).norm(dim=1).topk(len(logits) // 20).indices
        kept[worst] = ~near_ties(MODELS[name], prompt, LIMITS[dtype])[worst]
    error = relative_error(logits[kept], expected["logits"][kept])
    print(f"{name} {dtype} {config}: relative error {error:.2g}")
    return error, core.ready.kernels


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", sorted(MODELS))
def test_on_the_gpu(name, dtype):
    error, operations = run_on_fast_kernels(name, dtype, **({"fp8_arithmetic": False} if name in FP8_MODELS else {}))
    assert "fp8_matmul" not in operations
    assert error < LIMITS[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", FP8_MODELS)
def test_with_fp8_arithmetic(name, dtype):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8 arithmetic")
    expected, (error, operations) = load_file(MODELS[name] / "expected.safetensors"), run_on_fast_kernels(name, dtype)
    assert "fp8_matmul" in operations
    assert error < fp8_arithmetic_limit(expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("folder", sorted((COMMITTED / "modules").iterdir()), ids=lambda folder: folder.name)
def test_rarer_layouts_module_by_module(folder, device):
    expected = load_file(folder / "expected.safetensors")
    checkpoint = Checkpoint(folder, "auto", torch.device(device))
    for module in {name.rpartition(".")[0] for name in expected}:
        inputs, outputs = expected[f"{module}.inputs"], expected[f"{module}.outputs"]
        weight = checkpoint.stored_weight(module, Axis(outputs.shape[1]), Axis(inputs.shape[1]))
        assert isinstance(weight, DenseWeight) == (module == "layers.ignored"), module
        if (scales := checkpoint.input_scales(module, inputs.shape[1])) is not None:
            inputs = inputs * scales.cpu()
        assert relative_error(inputs @ weight.dequantize().cpu().T, outputs) < 1e-6, module
    checkpoint.require_all_read()
