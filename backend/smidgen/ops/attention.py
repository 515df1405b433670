"""Rope with the cache's write, and paged attention, with the cases that test them."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from smidgen.contracts.cache import PAGE_SIZE
from smidgen.ops.selection import (
    REFERENCE,
    Cases,
    Operation,
    Run,
    gluon_function,
    kernel_module,
    numba_function,
    plain_operation,
    triton_function,
)
from smidgen.ops.selector import Selector
from smidgen.ops.target import Target
from smidgen_kernels.attention.planner import Span, make_plan
from smidgen_kernels.attention.reference import Scoring, attention, rope_and_attend
from smidgen_kernels.attention_plan import Plan, PlanShape
from smidgen_kernels.norm.reference import Norm
from smidgen_kernels.output_gate.reference import gate_output
from smidgen_kernels.paging import PagedBatch, as_stored
from smidgen_kernels.rope.reference import PLAIN_HEADS, HeadOptions, QueryScale, rope_and_store

Runs = list[tuple[int, int]]  # the first position and the tokens of each request


@dataclass(frozen=True, kw_only=True)
class AttentionShape:
    """What decides which variants of the kernels a layer launches. The defaults are Llama's."""

    heads: int
    kv_heads: int
    head_size: int
    page_size: int = PAGE_SIZE
    unrotated: int = 0  # of a head's values
    qk_norm: bool = False
    options: HeadOptions = PLAIN_HEADS
    windowed: bool = False
    capped: bool = False
    sinks: bool = False

    def __str__(self) -> str:
        extras = {
            f"{self.unrotated} unrotated": self.unrotated,
            "normed": self.qk_norm,
            f"from {self.options.projected}": self.options.projected != "qkv",
            "normed values": self.options.normed_values,
            "pairs span the head": self.options.pairs_span_head,
            "scaled queries": self.options.query_scale,
            "windowed": self.windowed,
            "capped": self.capped,
            "sinks": self.sinks,
        }
        sizes = f"{self.heads}/{self.kv_heads} heads of {self.head_size}"
        return f"[{', '.join([sizes, *filter(extras.get, extras)])}]"


class AttentionKernels(NamedTuple):
    rope_and_store: Run
    attend: Run
    rope_and_attend: Run | None  # both in one kernel, for a batch with distinct rows
    plan_shape: PlanShape | None  # of the plans that `attend` follows

    @classmethod
    def bind(cls, selector: Selector, shape: AttentionShape) -> Self:
        of_rope = replace(shape, windowed=False, capped=False, sinks=False)
        rope = selector.choose(ROPE, of_rope, of_rope)
        of_attention = replace(shape, options=PLAIN_HEADS)
        attend = selector.choose(ATTENTION, of_attention, of_attention)
        in_gluon = selector.chosen[ATTENTION.name] == {"gluon"}
        plan_shape = plan_shape_of(selector.target, shape) if in_gluon else None
        fused = None
        if in_gluon and REFERENCE not in selector.chosen[ROPE.name] and _suits_fused_kernel(shape):
            fused = selector.fast(ROPE_AND_ATTEND, shape, f"{shape} with rope")
        return cls(rope, attend, fused, plan_shape)


def plan_shape_of(target: Target, shape: AttentionShape) -> PlanShape | None:
    if shape.windowed:
        return None
    sizes = (shape.heads, shape.kv_heads, shape.head_size)
    return kernel_module("attention.tiles").plan_shape(
        target.gpu, *sizes, fp8_cache=target.fp8_cache, capped=shape.capped
    )


def _suits_fused_kernel(shape: AttentionShape) -> bool:
    if shape.options.projected != "qkv" or shape.options.pairs_span_head:
        return False
    group = shape.heads // shape.kv_heads
    return kernel_module("attention.tiles").suits_page_kernel(group, shape.head_size, shape.page_size, shape.capped)


def paged_case(
    target: Target, shape: AttentionShape, runs: Runs
) -> tuple[torch.Tensor, torch.Tensor | None, PagedBatch]:
    """A random cache in shuffled pages, its scales, and a batch of these runs, whose decodes come first."""
    needed = [-(-(start + count) // shape.page_size) for start, count in runs]
    pages = torch.randperm(sum(needed), generator=torch.Generator().manual_seed(0)).split(needed)
    decodes = sum(count == 1 for _, count in runs)
    batch = PagedBatch(
        positions=target.ints([position for start, count in runs for position in range(start, start + count)]),
        rows=target.ints([row for row, (_, count) in enumerate(runs) for _ in range(count)]),
        page_table=target.ints(torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True)),
        page_size=shape.page_size,
        decode_tokens=decodes,
        prefill_starts=target.ints(list(accumulate((count for _, count in runs[decodes:]), initial=decodes))),
    )
    cache = target.random(2, sum(needed), shape.page_size, shape.kv_heads, shape.head_size)
    if not target.fp8_cache:
        return cache, None, batch
    scales = torch.linspace(0.01, 0.05, 2 * shape.kv_heads, device=target.device).view(2, -1)  # some keys saturate
    return as_stored(cache, scales), scales, batch


def _spoil_unread(cache: torch.Tensor, batch: PagedBatch, runs: Runs, window: int | None) -> None:
    """Fills the rest of each request's last page, and the pages behind its window, with all ones: NaN in any dtype."""
    size = batch.page_size
    slots = []
    for pages, (start, count) in zip(batch.page_table.tolist(), runs, strict=True):
        end = start + count
        freed = max(start + 1 - window, 0) // size * size if window else 0
        slots += [pages[at // size] * size + at % size for at in (*range(freed), *range(end, end + -end % size))]
    cache.view(torch.uint8).flatten(1, 2)[:, slots] = 255


def _rope_case(target: Target, shape: AttentionShape, runs: Runs) -> tuple[Any, ...]:
    cache, scales, batch = paged_case(target, shape, runs)
    angles = target.random(max(map(sum, runs)) + 3, (shape.head_size - shape.unrotated) // 2).float()
    rotation = torch.stack((angles.cos(), angles.sin()), 1)
    options = shape.options
    if options.query_scale:  # a model's own period is longer than these runs
        options = options._replace(query_scale=QueryScale(0.1, 19))
    parts = len(options.projected)
    qkv = 2 * target.random(len(batch.positions), (shape.heads + (parts - 1) * shape.kv_heads) * shape.head_size)
    qk_norm = Norm(target.random(min(parts, 2), shape.head_size).float(), 1e-6) if shape.qk_norm else None
    return qkv, qk_norm, cache, scales, batch, rotation, batch.positions + 3, options


def _rope_cases(target: Target, shape: AttentionShape) -> Cases:
    yield _rope_case(target, shape, [(0, 1), (40, 1), (13, 21)])


def _decode_batches(target: Target, shape: AttentionShape) -> list[tuple[Runs, Scoring]]:
    """Each has a window for it: one that spans blocks and parts, or one that is smaller than a page."""
    batches = [([(0, 1), (64, 1), (700, 1)], 300), ([(1500, 1)], 7)]
    if target.device.type == "cuda" or target.posing_as:
        count = kernel_module("attention.tiles").programs_reaching_every_tile(target.gpu) // shape.kv_heads
        batches.append(([(200, 1)] + [(index % 20, 1) for index in range(count)], 100))
    scale = 0.9 * shape.head_size**-0.5
    cap = 3.0 if shape.capped else None
    # From negligible to about the weight of all the keys of a long context.
    sinks = torch.linspace(-2, 7, shape.heads, device=target.device) if shape.sinks else None
    return [(runs, Scoring(scale, window if shape.windowed else None, cap, sinks)) for runs, window in batches]


def _attention_cases(target: Target, shape: AttentionShape) -> Cases:
    prefills: list[Runs] = [[(0, 2), (0, 150), (423, 37)], [(120, 40)], []]
    for (decodes, scoring), others in zip(_decode_batches(target, shape), prefills, strict=False):
        cache, scales, batch = paged_case(target, shape, decodes + others)
        _spoil_unread(cache, batch, decodes + others, scoring.window)
        yield 2 * target.random(len(batch.positions), shape.heads, shape.head_size), cache, scales, batch, scoring
    is_hopper = (target.device.type == "cuda" or target.posing_as) and target.gpu.is_hopper
    if is_hopper and (plan_shape := plan_shape_of(target, shape)):
        yield *_planned_case(target, shape, plan_shape), scoring


def _planned_case(target: Target, shape: AttentionShape, plan_shape: PlanShape) -> tuple[Any, ...]:
    """Nested prefixes, a token that shares none, and prefills. Tiles and pieces are both whole and cut."""
    runs = [(530, 1), (3, 1), (700, 1), (672, 1), (400, 1), (0, 2), (500, 19)]
    spans = [Span([3, 0, 2], 0, 528), Span([2, 3], 528, 672)]
    cache, scales, batch = paged_case(target, shape, runs)
    for tokens, start, end in spans:
        pages = slice(start // shape.page_size, end // shape.page_size)
        batch.page_table[list(tokens), pages] = batch.page_table[tokens[0], pages].clone()
    _spoil_unread(cache, batch, runs, None)
    positions = np.concatenate([np.arange(start, start + count) for start, count in runs])
    slots, lists = make_plan(plan_shape, positions, [5, 7, len(positions)], spans)
    batch = replace(batch, plan=Plan(plan_shape, slots, *(target.ints(each.tolist()) for each in lists)))
    return 2 * target.random(len(positions), shape.heads, shape.head_size), cache, scales, batch


def _rope_and_attend_cases(target: Target, shape: AttentionShape) -> Cases:
    for runs, scoring in _decode_batches(target, shape):
        yield *_rope_case(target, shape, runs), scoring


def _output_gate_cases(target: Target, shape: AttentionShape) -> Cases:
    yield (
        target.random(3, shape.heads * shape.head_size),
        target.random(3, 2 * (shape.heads + shape.kv_heads) * shape.head_size),
    )


OUTPUT_GATE = plain_operation("output_gate", gate_output, _output_gate_cases, on_cpu=False)
ROPE = replace(plain_operation("rope", rope_and_store, _rope_cases, on_cpu=True), writes_argument=2)
ATTENTION = Operation(
    "attention",
    lambda *_: attention,
    tuple(kind("attention", "attention") for kind in (gluon_function, triton_function, numba_function)),
    _attention_cases,
    reference_fits_graphs=False,  # it reads lengths on the host
)
ROPE_AND_ATTEND = Operation(
    "attention",
    lambda *_: rope_and_attend,
    (gluon_function("attention", "rope_and_attend"),),
    _rope_and_attend_cases,
    writes_argument=2,
)
