"""Checkpoints from the real quantizers, against transformers on the weights as those tools dequantize them."""

import pytest
from safetensors.torch import load_file

from smidgen.errors import CheckpointError
from support.core import Core
from support.models import LIMITS, TOOL_WRITTEN, relative_error

pytestmark = pytest.mark.skipif(
    not TOOL_WRITTEN.is_dir(), reason="no tool-written checkpoints: name their folder in SMIDGEN_TEST_CHECKPOINTS"
)

SERVED = [
    "autogptq-llama-4b-g128-legacy",
    "gptq-llama-4b-g128",
    "gptq-llama-4b-g32-actorder-asym",
    "gptq-llama-4b-g64-v2",
    "gptq-llama-4b-gneg1",
    "gptq-llama-8b-g128",
    "gptq-llama-dynamic-tf5",
]


@pytest.mark.parametrize("name", SERVED)
def test_float32_on_the_cpu(name):
    expected, core = load_file(TOOL_WRITTEN / name / "expected.safetensors"), Core(TOOL_WRITTEN / name)
    prompt = expected["input_ids"].tolist()
    assert (core.ready.kernels["int_matmul"], core.ready.fallbacks) == ("numba", [])
    assert relative_error(core.prompt_logits(prompt), expected["logits"]) < LIMITS["float32"]
    assert core.generate(prompt, max_tokens=16).tokens == expected["greedy"].tolist()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_on_the_cpu(dtype, caplog):
    folder = TOOL_WRITTEN / "gptq-llama-4b-g32-actorder-asym"
    expected = load_file(folder / "expected.safetensors")
    logits = Core(folder, dtype=dtype).prompt_logits(expected["input_ids"].tolist())
    assert relative_error(logits, expected["logits"]) < LIMITS[dtype]
    assert "compute in float32 only" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", SERVED)
def test_on_the_triton_kernels(name, dtype):
    expected = load_file(TOOL_WRITTEN / name / "expected.safetensors")
    core = Core(TOOL_WRITTEN / name, "cuda", dtype=dtype)
    assert core.ready.fallbacks == []
    assert {kernel for operation, kernel in core.ready.kernels.items() if operation != "dense_matmul"} <= {
        "triton",
        "gluon",
    }
    error = relative_error(core.prompt_logits(expected["input_ids"].tolist()), expected["logits"])
    print(f"{name} {dtype}: relative error {error:.2g}")
    assert error < LIMITS[dtype]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gptq-llama-2b-g32", "2 bits a weight; GPTQ is served at 4 and 8"),
        ("quirk-gptqmodel4-3b", "3 bits a weight"),
        ("ct-llama-w4a16-g128", "quant_method is 'compressed-tensors'"),
        ("bnb-llama-nf4-dq", "quant_method is 'bitsandbytes'"),
        ("gptq-mistral-sw8", "model_type is 'mistral'"),
    ],
)
def test_what_is_not_served_is_refused_by_name(name, cause):
    with pytest.raises(CheckpointError, match=cause):
        Core(TOOL_WRITTEN / name)
