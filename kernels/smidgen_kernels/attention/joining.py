"""Merges the parts that a plan's tiles and pieces have left, by their log-sum-exp and in a fixed order."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from smidgen_kernels.attention import tiles
from smidgen_kernels.attention.placing import keep_the_chain
from smidgen_kernels.attention_plan import JOIN_COLUMNS, Parts, Plan
from smidgen_kernels.gpu import Gpu, ceil_div

_VALUES_AT_ONCE = 512  # of a token's heads
_PARTS_AT_ONCE = 8
_PROGRAMS_PER_PROCESSOR = 6


@triton.jit(do_not_specialize=["heads"])
def _join(
    OUT: tl.tensor,
    PARTS: tl.tensor,
    PART_WEIGHTS: tl.tensor,
    COUNTS: tl.tensor,
    JOINS: tl.tensor,
    heads: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    if CHAINED:
        gdc_launch_dependents()
    blocks = tl.cdiv(heads, BLOCK_H)
    d = tl.arange(0, BLOCK_D)[None, None, :]
    for index in tl.range(tl.program_id(0), tl.load(COUNTS + 1) * blocks, tl.num_programs(0), num_stages=1):
        join = JOINS + index // blocks * COLUMNS
        token = tl.load(join)
        first_slot = tl.load(join + 1)
        parts = tl.load(join + 2)
        head = index % blocks * BLOCK_H + tl.arange(0, BLOCK_H)[:, None, None]
        total = tl.zeros((BLOCK_H, 1, BLOCK_D), tl.float32)
        mass = tl.zeros((BLOCK_H, 1, 1), tl.float32)
        peak = mass - 1e30
        if CHAINED:
            gdc_wait()
        for first_part in tl.range(0, parts, BLOCK_P, num_stages=1):
            part = first_part + tl.arange(0, BLOCK_P)[None, :, None]
            at = (first_slot + part) * heads + head
            stored = (head < heads) & (part < parts)
            results = tl.load(PARTS + at * HEAD_SIZE + d, stored & (d < HEAD_SIZE), 0.0, cache_modifier=".cg")
            logs = tl.load(PART_WEIGHTS + at, stored, float("-inf"), cache_modifier=".cg")
            new_peak = tl.maximum(peak, tl.max(logs, 1, keep_dims=True))
            shares = tl.exp2(logs - new_peak)
            decay = tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(results * shares, 1, keep_dims=True)
            mass = mass * decay + tl.sum(shares, 1, keep_dims=True)
            peak = new_peak
        result = total / tl.maximum(mass, 1.0)  # only padding has less
        tl.store(OUT + (token * heads + head) * HEAD_SIZE + d, result, (head < heads) & (d < HEAD_SIZE))
    if CHAINED:
        keep_the_chain(True)


def join_parts(parts: Parts, plan: Plan, out: torch.Tensor, gpu: Gpu) -> None:
    _, heads, head_size = out.shape
    block_d = tiles.padded_head(head_size)
    block_h = _VALUES_AT_ONCE // block_d
    most = len(plan.joins) // JOIN_COLUMNS * ceil_div(heads, block_h)
    if most:
        _join[(min(most, _PROGRAMS_PER_PROCESSOR * gpu.processors),)](
            out, *parts, plan.counts, plan.joins, heads, head_size, JOIN_COLUMNS, _PARTS_AT_ONCE, block_h, block_d,
            **gpu.chaining,
        )  # fmt: skip
