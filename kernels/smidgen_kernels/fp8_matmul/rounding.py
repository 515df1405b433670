"""Rounds x to FP8, with the very operations of the reference: one step of FP8 is far more than any tolerance."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from smidgen_kernels.fp8_matmul import reference
from smidgen_kernels.fp8_matmul.packing import PackedMatrix
from smidgen_kernels.gpu import Gpu, await_inputs, ceil_div, power_of_two
from smidgen_kernels.spare_rows import new_rows

BLOCK = tl.constexpr(reference.BLOCK)
LARGEST = tl.constexpr(reference.LARGEST)
SMALLEST_SCALE = tl.constexpr(reference.SMALLEST_SCALE)


class Rounded(NamedTuple):
    codes: torch.Tensor  # e4m3 [rows, inputs], padded like the matrix
    scales: torch.Tensor  # float32 [blocks of inputs, or 1; rows], padded to 16 rows
    dtype: torch.dtype  # of x


@triton.jit
def scale_for(largest: tl.tensor) -> tl.tensor:
    return tl.maximum(largest * (1 / LARGEST), SMALLEST_SCALE)


@triton.jit
def rounded_at(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return (x * tl.div_rn(1.0, scale)).to(tl.float8e4nv)  # it saturates


@triton.jit
def _round_rows(
    X: tl.tensor,
    CODES: tl.tensor,
    SCALES: tl.tensor,
    inputs: tl.tensor,
    padded_inputs: tl.tensor,
    padded_rows: tl.tensor,
    static_scale: tl.tensor,
    limit: tl.tensor,
    BLOCKS: tl.constexpr,
    BLOCKED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    block = tl.arange(0, BLOCKS)[:, None]
    column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    await_inputs(CHAINED)
    x = tl.load(X + row * inputs + column, column < inputs, 0.0).to(tl.float32)
    largest = tl.max(tl.abs(x), 1, keep_dims=True) if BLOCKED else tl.max(tl.abs(x))
    largest = tl.where(largest > limit, limit, largest)
    scale = tl.where(static_scale > 0, static_scale, scale_for(largest))
    tl.store(CODES + row * padded_inputs + column, rounded_at(x, scale), column < padded_inputs)
    if BLOCKED:
        tl.store(SCALES + block * padded_rows + row, scale, block * BLOCK < padded_inputs)
    else:
        tl.store(SCALES + row, scale)


def empty_rounded(like: torch.Tensor, rows: int, inputs: int, blocked: bool) -> Rounded:
    blocks = ceil_div(inputs, reference.BLOCK)
    codes = new_rows(like, rows, blocks * reference.BLOCK, dtype=torch.float8_e4m3fn)
    scales = like.new_empty(blocks if blocked else 1, ceil_div(rows, 16) * 16, dtype=torch.float32)
    return Rounded(codes, scales, like.dtype)


def round_rows(x: torch.Tensor, matrix: PackedMatrix, gpu: Gpu) -> Rounded:
    return round_rows_with(x, gpu, static_scale=matrix.input_scale, blocked=matrix.blocked, limit=matrix.input_limit)


def round_rows_with(
    x: torch.Tensor, gpu: Gpu, static_scale: float | None = None, blocked: bool = False, limit: float = math.inf
) -> Rounded:
    rows = len(x)
    codes, scales, _ = empty_rounded(x, rows, x.shape[1], blocked)
    blocks = max(8, power_of_two(codes.shape[1] // reference.BLOCK))
    _round_rows[(rows,)](
        x, codes, scales, x.shape[1], codes.shape[1], scales.shape[1], static_scale or 0.0, limit, blocks, blocked,
        num_warps=min(16, max(4, blocks // 4)), **gpu.chaining,
    )  # fmt: skip
    return Rounded(codes, scales, x.dtype)
