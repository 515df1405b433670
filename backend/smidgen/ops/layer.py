"""The operations of a decoder layer that have no weight matrix, with the cases that test them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch

from smidgen.ops.selection import Operation, Run, gluon_function, kernel_module, numba_function, triton_function
from smidgen.ops.target import Target
from smidgen_kernels.activation.reference import Activation, activate
from smidgen_kernels.attention.reference import Scoring, attention, rope_and_attend
from smidgen_kernels.gather.reference import gather_columns
from smidgen_kernels.norm.reference import Norm, add_norm
from smidgen_kernels.paging import PagedBatch, as_stored
from smidgen_kernels.rope.reference import rope_and_store

Cases = Iterator[tuple[Any, ...]]
Runs = list[tuple[int, int]]  # the first position and the tokens of each request


@dataclass(frozen=True)
class LayerShape:
    """What decides which variants of the kernels a model launches. The defaults are Llama's."""

    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    page_size: int
    unrotated: int = 0  # of a head's values
    layer_norm: bool = False
    branch_norms: bool = False
    qk_norm: bool = False
    windowed: tuple[bool, ...] = (False,)  # the kinds of layer that it has
    capped: bool = False


def paged_case(target: Target, shape: LayerShape, runs: Runs) -> tuple[torch.Tensor, torch.Tensor | None, PagedBatch]:
    """A random cache in shuffled pages, its scales, and a batch of these runs, whose single tokens come first."""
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
    cache = target.random(2, sum(needed), shape.page_size, shape.kv_heads, shape.head_size)
    if not target.fp8_cache:
        return cache, None, batch
    scales = torch.linspace(0.01, 0.05, 2 * shape.kv_heads, device=target.device).view(2, -1)  # some keys saturate
    return as_stored(cache, scales), scales, batch


def _spoil_unwritten(cache: torch.Tensor, batch: PagedBatch, runs: Runs) -> None:
    """Fill the rest of each request's last page with NaNs, which all ones are in every dtype."""
    size, table = batch.page_size, batch.page_table.tolist()
    ends = [start + count for start, count in runs]
    slots = [
        table[row][at // size] * size + at % size
        for row, end in enumerate(ends)
        for at in range(end, end + -end % size)
    ]
    cache.view(torch.uint8).flatten(1, 2)[:, slots] = 255


def _shuffled(target: Target, length: int) -> torch.Tensor:
    return target.ints(torch.randperm(length, generator=torch.Generator().manual_seed(0)))


def _norm_cases(target: Target, shape: LayerShape) -> Cases:
    x, residual = 1 + 3 * target.random(3, shape.hidden), target.random(4, shape.hidden)[1:].clone()
    weight, bias, branch_weight = (row.float().clone() for row in target.random(6, shape.hidden)[:3])
    norm = Norm(weight, 1e-5, bias if shape.layer_norm else None)
    # The embedding, which is the first branch, never has a norm.
    for branch in (None, branch_weight) if shape.branch_norms else (None,):
        for order in (None, _shuffled(target, shape.hidden)):
            yield x, residual, branch, norm, order


def _rope_case(target: Target, shape: LayerShape, runs: Runs) -> tuple[Any, ...]:
    cache, scales, batch = paged_case(target, shape, runs)
    angles = target.random(max(map(sum, runs)) + 3, (shape.head_size - shape.unrotated) // 2).float()
    qkv = 2 * target.random(len(batch.positions), (shape.heads + 2 * shape.kv_heads) * shape.head_size)
    qk_norm = Norm(target.random(2, shape.head_size).float(), 1e-6) if shape.qk_norm else None
    return qkv, qk_norm, cache, scales, batch, torch.stack((angles.cos(), angles.sin()), 1), batch.positions + 3


def _rope_cases(target: Target, shape: LayerShape) -> Cases:
    yield _rope_case(target, shape, [(0, 1), (40, 1), (13, 21)])


def _single_runs(target: Target, shape: LayerShape) -> list[tuple[Runs, int]]:
    """Each batch has a window for it: one that spans blocks and parts, or one that is smaller than a page."""
    batches = [([(0, 1), (64, 1), (700, 1)], 300), ([(1500, 1)], 7)]
    if target.device.type == "cuda" or target.posing_as:
        count = kernel_module("attention.tiles").programs_reaching_every_tile(target.gpu) // shape.kv_heads
        batches.append(([(200, 1)] + [(index % 20, 1) for index in range(count)], 100))
    return batches


def _scorings(shape: LayerShape, window: int) -> Iterator[Scoring]:
    for windowed in shape.windowed:
        yield Scoring(0.9 * shape.head_size**-0.5, window if windowed else None, 3.0 if shape.capped else None)


def _attention_cases(target: Target, shape: LayerShape) -> Cases:
    chunks: list[Runs] = [[(0, 2), (0, 150), (403, 37)], [(110, 40)], []]
    for (singles, window), others in zip(_single_runs(target, shape), chunks, strict=False):
        cache, scales, batch = paged_case(target, shape, singles + others)
        _spoil_unwritten(cache, batch, singles + others)
        queries = 2 * target.random(len(batch.positions), shape.heads, shape.head_size)
        yield from ((queries, cache, scales, batch, scoring) for scoring in _scorings(shape, window))


def _rope_and_attend_cases(target: Target, shape: LayerShape) -> Cases:
    for runs, window in _single_runs(target, shape):
        yield from ((*_rope_case(target, shape, runs), scoring) for scoring in _scorings(shape, window))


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


def can_fuse_rope(shape: LayerShape) -> bool:
    """Whether the kernel of ROPE_AND_ATTEND takes this shape."""
    group = shape.heads // shape.kv_heads
    return kernel_module("attention.tiles").suits_page_kernel(group, shape.head_size, shape.page_size, shape.capped)


NORM = _operation("norm", add_norm, _norm_cases, on_cpu=True)
ROPE = _operation("rope", rope_and_store, _rope_cases, on_cpu=True, writes_argument=2)
ROPE_AND_ATTEND = Operation(
    "attention",
    lambda *_: rope_and_attend,
    (gluon_function("attention", "rope_and_attend"),),
    _rope_and_attend_cases,
    writes_argument=2,
)
ATTENTION = _operation("attention", attention, _attention_cases, on_cpu=True)
ATTENTION = replace(ATTENTION, kernels=(gluon_function("attention", "attention"), *ATTENTION.kernels))
ACTIVATION = _operation("activation", activate, _activation_cases, on_cpu=True)
GATHER = _operation("gather", gather_columns, _gather_cases, on_cpu=False)
