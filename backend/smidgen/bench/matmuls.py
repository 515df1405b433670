"""One block's four linear layers on our kernel, on Humming's and on torch's, in one run."""

import logging
import random
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F

from smidgen.bench.shapes import Scheme, Shape
from smidgen.errors import ConfigError, EngineError
from smidgen.ops import LayerShape, Ops, Target
from smidgen.ops.fp8 import Fp8Kernels
from smidgen.step import PAGE_SIZE
from smidgen.weights import FloatWeight, IntWeight, pack_codes

log = logging.getLogger(__name__)

ROWS = (1, 16, 64, 256, 2048)
BLOCKS = 6  # each with its own memory, so that no weight stays in L2
TURNS = 41
GROUP_SIZE = 128
ERROR_LIMIT = 1e-2
FP8_ERROR_LIMIT = 4e-2  # rounding the inputs to FP8 gives 2.7e-2
Quantized = IntWeight | FloatWeight
Layer = Callable[[torch.Tensor], torch.Tensor]


def _random_weight(outputs: int, inputs: int, bits: int) -> IntWeight:
    """Symmetric, and with both extremes in every group, so a peer that quantizes its values finds the same codes."""
    codes = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8, device="cuda")
    codes[:, 0::GROUP_SIZE], codes[:, 1::GROUP_SIZE] = 0, 2**bits - 1
    scales = (0.5 + torch.rand(outputs, inputs // GROUP_SIZE, device="cuda")).div(2**bits * 20).bfloat16()
    zeros = torch.full_like(scales, 2 ** (bits - 1), dtype=torch.uint8)
    return IntWeight(pack_codes(codes, bits), scales, zeros, torch.arange(inputs) // GROUP_SIZE, bits)


def _random_fp8_weight(outputs: int, inputs: int) -> FloatWeight:
    return FloatWeight.to_fp8(0.02 * torch.randn(outputs, inputs, device="cuda"))


def _humming(weight: Quantized) -> Layer:
    from humming.layer import HummingLayer

    settings: dict[str, Any] = {"weight_config": {"dtype": f"int{weight.bits}", "group_size": GROUP_SIZE}}
    if isinstance(weight, FloatWeight):
        settings = {"weight_config": {"dtype": "float8e4m3"}, "input_config": {"dtype": "float8e4m3"}}
    layer = HummingLayer(*weight.shape, torch_dtype=torch.bfloat16, **settings).cuda()
    layer.load_from_unquantized(weight.dequantize())
    layer.transform()
    return partial(layer, use_pdl=True) if isinstance(weight, FloatWeight) else layer


_rounded_once = cache(FloatWeight.to_fp8)  # for all layers, since only the first block runs before a graph is recorded


def _matmul_alone(ops: Ops, weight: Quantized, rounded: dict[torch.Tensor, Any]) -> Layer:
    """Ours on inputs that were rounded outside the timing, as torch's are."""
    matmul = ops.matmuls.linear(weight.sorted_by_group()[0])
    if not isinstance(kernels := matmul.kernel, Fp8Kernels):
        raise ConfigError("--kernels --format fp8 needs a GPU with FP8 arithmetic")

    def multiply(x: torch.Tensor) -> torch.Tensor:
        if x not in rounded:
            rounded[x] = kernels.round_rows(x, matmul.matrix)
        return kernels.multiply(rounded[x], matmul.matrix)

    return multiply


def _scaled_mm(weight: Quantized, fast_sums: bool) -> Layer:
    """Its inputs are rounded to FP8 once, outside the timing."""
    codes, scales = weight.codes.clone().view(torch.float8_e4m3fn).T, weight.scales.T.contiguous()

    def multiply(x: torch.Tensor) -> torch.Tensor:
        x_codes, x_scales = _rounded_once(x).codes.view(torch.float8_e4m3fn), _rounded_once(x).scales
        return torch._scaled_mm(x_codes, codes, x_scales, scales, out_dtype=x.dtype, use_fast_accum=fast_sums)

    return multiply


def _graph(layers: list[Layer], inputs: list[torch.Tensor]) -> tuple[torch.cuda.CUDAGraph, list[torch.Tensor]]:
    """The graph, and where its last block writes."""
    for layer, x in zip(layers, inputs, strict=False):
        layer(x)  # compiles
    graph, outputs = torch.cuda.CUDAGraph(), deque[torch.Tensor](maxlen=len(inputs))
    with torch.cuda.graph(graph):
        outputs.extend(layer(x) for layer, x in zip(layers, inputs * BLOCKS, strict=True))
    return graph, list(outputs)


def _microseconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # the timed replay then queues behind this one, and waits for no launch
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / BLOCKS


def time_block(shape: Shape, scheme: Scheme) -> dict[str, dict[int, float]]:
    """Microseconds, by kernel and rows."""
    if not torch.cuda.is_available():
        raise ConfigError("--kernels needs a GPU, and torch finds none")
    head_size = shape.hidden // shape.heads
    target = Target(torch.device("cuda", torch.cuda.current_device()), torch.bfloat16, max(ROWS))
    ops = Ops(target, LayerShape(shape.hidden, shape.heads, shape.kv_heads, head_size, PAGE_SIZE), shape.vocab_size)
    qkv = shape.hidden + 2 * shape.kv_heads * head_size
    sizes = [(qkv, shape.hidden), (shape.hidden,) * 2, (2 * shape.mlp, shape.hidden), (shape.hidden, shape.mlp)]
    is_fp8 = scheme.format == "fp8"
    weights = [_random_fp8_weight(*size) if is_fp8 else _random_weight(*size, scheme.bits) for size in sizes]

    kernels: dict[str, Callable[[Quantized], Layer]] = {
        "smidgen": lambda weight: ops.matmuls.linear(weight.sorted_by_group()[0])
    }
    if find_spec("humming"):
        kernels["humming"] = _humming
    else:
        log.warning("Humming is left out: the package humming-kernels is not installed.")
    if is_fp8:
        kernels["smidgen_matmul_alone"] = partial(_matmul_alone, ops, rounded={})
        kernels["scaled_mm"] = partial(_scaled_mm, fast_sums=False)
        kernels["scaled_mm_fast_accum"] = partial(_scaled_mm, fast_sums=True)
    kernels["cublas_bfloat16"] = lambda weight: partial(F.linear, weight=weight.dequantize().bfloat16())
    layers = {name: [prepare(weight) for weight in weights * BLOCKS] for name, prepare in kernels.items()}
    if ops.fallbacks:
        raise EngineError(f"a kernel fell back: {ops.fallbacks[0]}")

    results: dict[str, dict[int, float]] = {name: {} for name in kernels}
    for rows in ROWS:
        inputs = [target.random(rows, weight.shape[1]) for weight in weights]
        graphs = {name: _graph(layers[name], inputs) for name in kernels}
        # Kernels take turns, in changing order: at the card's power limit, each is slowed by the one before it.
        orders = [random.Random(turn).sample(list(graphs), len(graphs)) for turn in range(TURNS)]
        turns = [{name: _microseconds(graphs[name][0]) for name in order} for order in orders]
        for name, (_, outputs) in graphs.items():
            results[name][rows] = median(turn[name] for turn in turns)
            for weight, x, y in zip(weights, inputs, outputs, strict=True):
                expected = x.float() @ weight.dequantize().T
                if not (error := (y - expected).norm() / expected.norm()) < (
                    FP8_ERROR_LIMIT if is_fp8 else ERROR_LIMIT
                ):
                    raise EngineError(f"{name} is wrong by {error:.3f} on {rows} rows of {list(weight.shape)}")
    return results
