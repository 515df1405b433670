"""The operations of a decoder layer that have no weight matrix, with the cases that test them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from smidgen.ops.selection import Operation, Run, kernel_module, numba_function, triton_function
from smidgen.ops.target import Target
from smidgen_kernels.activation.reference import Activation, activate
from smidgen_kernels.attention.reference import attention
from smidgen_kernels.gather.reference import gather_columns
from smidgen_kernels.norm.reference import add_rms_norm
from smidgen_kernels.paging import PagedBatch
from smidgen_kernels.rope.reference import rope_and_store

Cases = Iterator[tuple[Any, ...]]


@dataclass(frozen=True)
class LayerShape:
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    page_size: int


def paged_case(target: Target, shape: LayerShape, runs: list[tuple[int, int]]) -> tuple[torch.Tensor, PagedBatch]:
    """A random cache in shuffled pages, and a batch of (first position, tokens) runs, the single tokens first."""
    needed = [-(-(start + count) // shape.page_size) for start, count in runs]
    pages = torch.randperm(sum(needed), generator=torch.Generator().manual_seed(0)).split(needed)
    singles = sum(count == 1 for _, count in runs)
    batch = PagedBatch(
        positions=target.ints([position for start, count in runs for position in range(start, start + count)]),
        rows=target.ints([row for row, (_, count) in enumerate(runs) for _ in range(count)]),
        page_table=target.ints(torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True)),
        page_size=shape.page_size,
        singles=singles,
        chunk_starts=target.ints(list(accumulate((count for _, count in runs[singles:]), initial=singles))),
    )
    return target.random(2, sum(needed), shape.page_size, shape.kv_heads, shape.head_size), batch


def _shuffled(target: Target, length: int) -> torch.Tensor:
    return target.ints(torch.randperm(length, generator=torch.Generator().manual_seed(0)))


def _norm_cases(target: Target, shape: LayerShape) -> Cases:
    x, residual, weight = (
        target.random(3, shape.hidden),
        target.random(4, shape.hidden)[1:],
        target.random(shape.hidden),
    )
    for order in (None, _shuffled(target, shape.hidden)):
        yield x, residual.clone(), weight, 1e-5, order


def _rope_cases(target: Target, shape: LayerShape) -> Cases:
    cache, batch = paged_case(target, shape, [(0, 1), (40, 1), (13, 21)])
    angles = target.random(41, shape.head_size // 2).float()
    qkv = target.random(len(batch.positions), (shape.heads + 2 * shape.kv_heads) * shape.head_size)
    yield qkv, torch.stack((angles.cos(), angles.sin()), 1), cache, batch


def _attention_cases(target: Target, shape: LayerShape) -> Cases:
    batches = [[(0, 1), (70, 1), (700, 1), (0, 2), (0, 150), (203, 37)], [(1500, 1)]]
    if target.device.type == "cuda" or target.posing_as:  # so many requests that no context is split
        count = kernel_module("attention.tiles").unsplit_programs(target.gpu) // shape.kv_heads + 1
        batches.append([(200, 1)] + [(index % 20, 1) for index in range(count)])
    for runs in batches:
        cache, batch = paged_case(target, shape, runs)
        yield 2 * target.random(len(batch.positions), shape.heads, shape.head_size), cache, batch


def _activation_cases(target: Target, problem: tuple[Activation, int]) -> Cases:
    activation, width = problem
    return ((target.random(rows, (1 + activation.gated) * width), activation) for rows in (1, 3))


def _gather_cases(target: Target, shape: LayerShape) -> Cases:
    yield target.random(3, shape.hidden), _shuffled(target, shape.hidden).repeat(2)[1:].clone()


def _operation(name: str, reference: Run, cases: Callable[..., Cases], on_cpu: bool, **options: Any) -> Operation[Any]:
    """Its kernels lie in the package of that name, in functions that are named as the reference is."""
    kinds = (triton_function, numba_function) if on_cpu else (triton_function,)
    return Operation(
        name, lambda *_: reference, tuple(kind(name, reference.__name__) for kind in kinds), cases, **options
    )


NORM = _operation("norm", add_rms_norm, _norm_cases, on_cpu=True)
ROPE = _operation("rope", rope_and_store, _rope_cases, on_cpu=True, writes_argument=2)
ATTENTION = _operation("attention", attention, _attention_cases, on_cpu=True)
ACTIVATION = _operation("activation", activate, _activation_cases, on_cpu=True)
GATHER = _operation("gather", gather_columns, _gather_cases, on_cpu=False)
