"""Many rows on Hopper, through the Gluon kernel for block scales."""

import torch

from smidgen_kernels.experts.reference import Routing
from smidgen_kernels.fp8_experts import triton_kernel
from smidgen_kernels.fp8_experts.limits import most_few_rows
from smidgen_kernels.fp8_experts.packing import Fp8Stack
from smidgen_kernels.fp8_matmul.gluon_blocks import ROWS, Blocks, Layout, Strides, multiply_into
from smidgen_kernels.fp8_matmul.reference import BLOCK
from smidgen_kernels.fp8_matmul.rounding import empty_rounded, round_rows_with
from smidgen_kernels.gpu import Gpu
from smidgen_kernels.packed_matmul.expert_rows import list_tiles


def _blocks(stack: Fp8Stack) -> Blocks:
    _, pairs, steps = stack.codes.shape[:3]
    layout = Layout(
        pairs=pairs,
        halves=2,
        steps=steps,
        runs=Strides(32 * steps, 32, 16),
        half_rows=0,
        step_inputs=0,
        scales=Strides(2 * steps, 2, 1),
        columns=Strides(BLOCK, 0, stack.half),
        first_end=stack.half,
    )
    output_scales = stack.output_scales if stack.by_output else None
    return Blocks(stack.codes.view(-1, 8, BLOCK), stack.scales, layout, stack.gate, output_scales)


def tall_expert_matmul(x: torch.Tensor, stack: Fp8Stack, starts: torch.Tensor, gpu: Gpu) -> torch.Tensor:
    tiles, _ = list_tiles(starts, len(x), len(stack.codes), ROWS.value, gpu)
    y = x.new_empty(len(x), stack.width)
    multiply_into(y, round_rows_with(x, gpu, blocked=True), _blocks(stack), gpu, tiles)
    return y


def expert_matmul(
    x: torch.Tensor, stack: Fp8Stack, starts: torch.Tensor, gpu: Gpu, own: range | None = None
) -> torch.Tensor:
    """This kernel for many rows, and the Triton kernel for few."""
    if len(x) <= most_few_rows(len(starts) - 1):
        return triton_kernel.expert_matmul(x, stack, starts, gpu, own)
    return tall_expert_matmul(x, stack, starts[own.start :] if own else starts, gpu)


def expert_mlp(
    x: torch.Tensor, routing: Routing, up: Fp8Stack, down: Fp8Stack, gpu: Gpu, own: range | None = None
) -> torch.Tensor:
    """From a row for each token to one for each pair. A token is rounded once, and no 16-bit row lies in between."""
    rows = routing.rows.numel()
    starts = routing.starts[own.start :] if own else routing.starts
    tiles, tokens = list_tiles(starts, rows, len(up.codes), ROWS.value, gpu, routing.rows)
    gated = empty_rounded(x, rows, up.width, blocked=True)
    y = x.new_empty(rows, down.width)
    multiply_into(gated, round_rows_with(x, gpu, blocked=True), _blocks(up), gpu, tiles, tokens)
    multiply_into(y, gated, _blocks(down), gpu, tiles)
    return y
