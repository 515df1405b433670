"""What the kernel needs to know of each matrix, and how many warps share its tile. It needs no Triton."""

import math
from typing import NamedTuple

import torch

from smidgen_kernels.fp8_experts.packing import Fp8Stack
from smidgen_kernels.fp8_matmul.packing import PackedMatrix as Fp8Matrix
from smidgen_kernels.packed_matmul.packing import PackedMatrix

Matrix = torch.Tensor | PackedMatrix | Fp8Matrix | Fp8Stack
MOST_ROWS = 4
STEP = 128  # inputs
MOST_TOKENS = 1  # through experts
# The gain is a fixed time, and a looping kernel reads a large matrix faster.
_MOST_BYTES = {"rows": 32 << 20, "packed": 6 << 20, "fp8": 32 << 20}
_MOST_THIN_OUTPUTS = 640  # `dense_matmul` has a kernel for these
_HELD_REGISTERS = 80  # of a thread, for its weights and inputs, if there can be enough warps for that
_WORKING_REGISTERS = 32


class Layout(NamedTuple):
    kind: str  # "rows", "packed", "fp8" or "fp8_stack"
    codes: torch.Tensor
    bits: int
    outputs: int  # of the result
    gate: str | None = None
    scales: torch.Tensor | None = None  # or group words
    output_scales: torch.Tensor | None = None
    padded_outputs: int = 0
    half: int = 0  # of an FP8 stack
    bias: torch.Tensor | None = None
    span: int = STEP
    coding: str = "dense"
    gate_limit: float | None = None
    relu2: bool = False
    rounds_inputs: bool = False  # to FP8, with a scale for each step
    input_scale: float = 0.0  # unless it is 0, it is that scale
    input_limit: float = math.inf

    def __str__(self) -> str:
        """What decides the kernel's variant, beside the weights' format and shape."""
        extras = {"scaled by output": self.output_scales, "with a bias": self.bias}
        return ", ".join([self.kind, *(name for name, tensor in extras.items() if tensor is not None)])

    @property
    def tiles(self) -> int:
        """Each has two runs of 8 outputs, which a gate makes one."""
        return -(-(self.half or self.outputs) // (8 if self.gate or self.half else 16))


def layout_of(matrix: Matrix) -> Layout:
    """An `Fp8Matrix` can be multiplied only if it has block scales."""
    if isinstance(matrix, torch.Tensor):
        return Layout("rows", matrix, bits=16, outputs=len(matrix))
    if isinstance(matrix, PackedMatrix):
        return Layout(
            "packed",
            matrix.codes,
            bits=matrix.bits,
            outputs=matrix.outputs,
            gate=matrix.gate,
            scales=matrix.groups,
            padded_outputs=matrix.groups.shape[-1],
            bias=matrix.bias,
            span=matrix.span,
            coding=matrix.coding,
            gate_limit=matrix.limit,
            relu2=matrix.relu2,
        )
    if isinstance(matrix, Fp8Matrix):
        return Layout(
            "fp8",
            matrix.codes,
            bits=8,
            outputs=matrix.outputs,
            gate=matrix.gate,
            scales=matrix.scales,
            padded_outputs=len(matrix.codes),
            rounds_inputs=True,
            input_scale=matrix.input_scale or 0.0,
            input_limit=matrix.input_limit,
        )
    return Layout(
        "fp8_stack",
        matrix.codes,
        bits=8,
        outputs=matrix.width,
        gate=matrix.gate,
        scales=None if matrix.by_output else matrix.scales,
        output_scales=matrix.output_scales if matrix.by_output else None,
        padded_outputs=matrix.codes.shape[1] * 2 * STEP,
        half=matrix.half,
        rounds_inputs=True,
    )


class Plan(NamedTuple):
    rows: int
    warps: int
    registers: int  # the most for each thread. Left alone, the assembler takes twice as many


def plan_for(layout: Layout, inputs: int, summed: int = 1, rows: int = 1) -> Plan | None:
    """For a tile of that many experts' matrices. None if a processor's registers cannot hold it."""
    if layout.kind == "rows" and (inputs % 8 or not layout.codes.is_contiguous()):
        return None
    rows = 1 if rows == 1 else MOST_ROWS
    steps = summed * -(-inputs // STEP)
    group_words = {16: 0, 8: STEP // layout.span, 4: max(1, 64 // layout.span)}[layout.bits]
    for warps in (4, 8, 16):
        held = -(-steps // warps) * (2 * layout.bits + 2 * group_words + (summed > 1) + 2 * (rows - 1))
        if held <= _HELD_REGISTERS:
            break
    registers = held + -held % 8 + _WORKING_REGISTERS
    if registers > 128:
        return None
    has_table = layout.coding not in ("int", "dense", "e4m3")  # whose values take registers too
    return Plan(rows, warps, 128 if has_table else registers)


def most_rows(matrix: Matrix, inputs: int) -> int:
    """Up to which the kernel is faster than the matrix's own."""
    layout = layout_of(matrix)
    if layout.codes.nbytes > _MOST_BYTES[layout.kind] or (isinstance(matrix, Fp8Matrix) and not matrix.blocked):
        return 0
    if layout.kind == "rows" and layout.outputs <= _MOST_THIN_OUTPUTS:
        return 0
    choices = (1,) if layout.kind == "packed" else (MOST_ROWS, 1)
    return next((rows for rows in choices if plan_for(layout, inputs, rows=rows)), 0)


def most_tokens(up: Matrix, down: Matrix, hidden: int, width: int, top_k: int) -> int:
    """Up to which it is faster for each token to read its own experts."""
    return MOST_TOKENS if plan_for(layout_of(up), hidden) and plan_for(layout_of(down), width, top_k) else 0
