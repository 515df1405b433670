"""One block's four linear layers on our kernel, on Humming's and on torch's, in one run."""

import json
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F

from smidgen.errors import ConfigError, EngineError
from smidgen.ops import NormShape, Ops, Selector, Target
from smidgen.ops.few_rows import ByRows
from smidgen.ops.fp8 import Fp8Kernels
from smidgen.ops.fp8_over_4_bits import ExactOrFp8
from smidgen.tools.bench.graph_timing import COPIES, gpu_for, microseconds_in_turns, record
from smidgen.tools.bench.shapes import Scheme, Shape
from smidgen.weights import FloatWeight, IntWeight, pack_codes

log = logging.getLogger(__name__)

ROWS = (1, 16, 64, 256, 2048)
GROUP_SIZE = 128
ERROR_LIMIT = 1e-2
FP8_ERROR_LIMIT = 4e-2  # rounding the inputs to FP8 gives 2.7e-2
LOSSY_ERROR_LIMIT = 2**0.5 * FP8_ERROR_LIMIT  # 4-bit weights are rounded to FP8 as well
Quantized = IntWeight | FloatWeight
Layer = Callable[[torch.Tensor], torch.Tensor]


def _random_weight(outputs: int, inputs: int, bits: int) -> IntWeight:
    """Symmetric, and with both extremes in every group, so a peer that quantizes its values finds the same codes."""
    codes = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8, device="cuda")
    codes[:, 0::GROUP_SIZE] = 0
    codes[:, 1::GROUP_SIZE] = 2**bits - 1
    scales = (0.5 + torch.rand(outputs, inputs // GROUP_SIZE, device="cuda")).div(2**bits * 20).bfloat16()
    zeros = torch.full_like(scales, 2 ** (bits - 1), dtype=torch.uint8)
    return IntWeight(
        codes=pack_codes(codes, bits), scales=scales, zeros=zeros, groups=torch.arange(inputs) // GROUP_SIZE, bits=bits
    )


def _random_fp8_weight(outputs: int, inputs: int) -> FloatWeight:
    return FloatWeight.to_fp8(0.02 * torch.randn(outputs, inputs, device="cuda"))


def _humming(weight: Quantized, rounds_inputs: bool) -> Layer:
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    fp8 = {"dtype": "float8e4m3"}
    integers = {"dtype": f"int{weight.bits}", "group_size": GROUP_SIZE}
    settings: dict[str, Any] = {"weight_config": fp8 if isinstance(weight, FloatWeight) else integers}
    if rounds_inputs:
        settings["input_config"] = fp8
    layer = HummingLayer(*weight.shape, torch_dtype=torch.bfloat16, **settings).cuda()
    layer.load_from_unquantized(weight.dequantize())
    layer.transform()
    # Its own choice of kernel for each range of rows. It would otherwise compile those of every range.
    choices = get_heuristics_config(layer.humming_config)
    used = [(low, high, kernel) for low, high, kernel in choices if any(low < rows <= high for rows in ROWS)]
    return partial(layer, tuning_config=json.dumps(used), use_pdl=rounds_inputs or None)


_rounded_once = cache(FloatWeight.to_fp8)  # for all layers, since only the first block runs before a graph is recorded


def _matmul_alone(ops: Ops, weight: Quantized, rounded: dict[torch.Tensor, Any]) -> Layer:
    """Ours on inputs that were rounded outside the timing, as torch's are."""
    matmul = ops.matmuls.linear(weight.sorted_by_group()[0])
    kernels = matmul.kernel.many_rows if isinstance(matmul.kernel, ByRows) else matmul.kernel
    if not isinstance(kernels, Fp8Kernels):
        raise ConfigError("--kernels --format fp8 needs a GPU with FP8 arithmetic")

    def multiply(x: torch.Tensor) -> torch.Tensor:
        if x not in rounded:
            rounded[x] = kernels.round_rows(x, matmul.matrix)
        return kernels.multiply(rounded[x], matmul.matrix)

    return multiply


def _scaled_mm(weight: Quantized, fast_sums: bool) -> Layer:
    """Its inputs are rounded to FP8 once, outside the timing."""
    codes = weight.codes.clone().view(torch.float8_e4m3fn).T
    scales = weight.scales.T.contiguous()

    def multiply(x: torch.Tensor) -> torch.Tensor:
        x_codes = _rounded_once(x).codes.view(torch.float8_e4m3fn)
        x_scales = _rounded_once(x).scales
        return torch._scaled_mm(x_codes, codes, x_scales, scales, out_dtype=x.dtype, use_fast_accum=fast_sums)

    return multiply


def _prepare(
    kernels: dict[str, Callable[[Quantized], Layer]], weights: list[Quantized], target: Target
) -> dict[str, list[Layer]]:
    """Humming compiles in other processes, so its four layers are begun at once, beside our own compiling."""

    def compile_humming(weight: Quantized) -> None:
        kernels["humming"](weight)(target.random(1, weight.shape[1]))

    def copies(name: str) -> list[Layer]:
        return [kernels[name](weight) for weight in weights * COPIES]

    with ThreadPoolExecutor(len(weights)) as pool:
        compiled = pool.map(compile_humming, weights if "humming" in kernels else [])
        ours = copies("smidgen")
        list(compiled)
    return {name: ours if name == "smidgen" else copies(name) for name in kernels}


def time_block(shape: Shape, scheme: Scheme, fp8_activations: bool = False) -> dict[str, dict[int, float]]:
    """Microseconds, by kernel and rows."""
    head_size = shape.hidden // shape.heads
    is_fp8 = scheme.format == "fp8"
    target = Target(gpu_for("--kernels"), torch.bfloat16, max(ROWS), fp8_activations=fp8_activations)
    ops = Ops(Selector(target), NormShape(shape.hidden), shape.vocab_size)
    qkv = shape.hidden + 2 * shape.kv_heads * head_size
    sizes = [(qkv, shape.hidden), (shape.hidden,) * 2, (2 * shape.mlp, shape.hidden), (shape.hidden, shape.mlp)]
    weights = [_random_fp8_weight(*size) if is_fp8 else _random_weight(*size, scheme.bits) for size in sizes]

    def ours(weight: Quantized, may_be_lossy: bool) -> Layer:
        matmul = ops.matmuls.linear(weight.sorted_by_group()[0], may_be_lossy=may_be_lossy)
        if may_be_lossy and not isinstance(matmul, ExactOrFp8):
            raise ConfigError(f"--fp8-activations has no kernel on this GPU. {' '.join(ops.fallbacks)}".strip())
        return matmul

    kernels: dict[str, Callable[[Quantized], Layer]] = {"smidgen": partial(ours, may_be_lossy=fp8_activations)}
    if find_spec("humming"):
        kernels["humming"] = partial(_humming, rounds_inputs=is_fp8 or fp8_activations)
    else:
        log.warning("Humming is left out: the package humming-kernels is not installed.")
    if fp8_activations:
        kernels["smidgen_exact"] = partial(ours, may_be_lossy=False)
    if is_fp8:
        kernels["smidgen_matmul_alone"] = partial(_matmul_alone, ops, rounded={})
        kernels["scaled_mm"] = partial(_scaled_mm, fast_sums=False)
        kernels["scaled_mm_fast_accum"] = partial(_scaled_mm, fast_sums=True)
    kernels["cublas_bfloat16"] = lambda weight: partial(F.linear, weight=weight.dequantize().bfloat16())
    limits = dict.fromkeys(kernels, FP8_ERROR_LIMIT if is_fp8 else ERROR_LIMIT)
    if fp8_activations:
        limits |= {"smidgen": LOSSY_ERROR_LIMIT, "humming": LOSSY_ERROR_LIMIT}
    layers = _prepare(kernels, weights, target)
    if ops.fallbacks:
        raise EngineError(f"a kernel fell back: {ops.fallbacks[0]}")

    results: dict[str, dict[int, float]] = {name: {} for name in kernels}
    for rows in ROWS:
        inputs = [target.random(rows, weight.shape[1]) for weight in weights]
        recordings = {name: record(list(map(partial, each, inputs * COPIES))) for name, each in layers.items()}
        times = microseconds_in_turns(recordings)
        products = [x.float() @ weight.dequantize().T for weight, x in zip(weights, inputs, strict=True)]
        for name, recording in recordings.items():
            results[name][rows] = times[name]
            for weight, expected, y in zip(weights, products, recording.outputs, strict=True):
                error = (y - expected).norm() / expected.norm()
                if not error < limits[name]:
                    raise EngineError(f"{name} is wrong by {error:.3f} on {rows} rows of {list(weight.shape)}")
        log.info("%d rows: %s", rows, ", ".join(f"{name} {time:.1f} µs" for name, time in times.items()))
    return results
