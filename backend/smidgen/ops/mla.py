"""Latent attention's operations, the choice between its two forms, and the cases that test them."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from smidgen.contracts.cache import PAGE_SIZE
from smidgen.contracts.step import NO_ADAPTER
from smidgen.ops.attention import ATTENTION, AttentionShape, Runs, paged_case
from smidgen.ops.selection import Cases, Operation, gluon_function, kernel_module, triton_function
from smidgen.ops.selector import Selector
from smidgen.ops.target import Target
from smidgen_kernels.attention.reference import Scoring
from smidgen_kernels.lora.layout import LoraLayerWeights, Part, pack, tiles_of
from smidgen_kernels.mla.reference import (
    HeadAdapters,
    LatentHeads,
    absorbed_values,
    attend_absorbed,
    expand,
    store_latents,
)
from smidgen_kernels.norm.reference import Norm
from smidgen_kernels.paging import PagedBatch

__all__ = ["OPERATIONS", "HeadAdapters", "LatentHeads", "LatentKernels", "LatentShape"]


@dataclass(frozen=True, kw_only=True)
class LatentShape:
    """What decides which variants of the kernels a layer launches."""

    heads: int
    query_rank: int | None  # None: the queries come straight from the hidden state
    latent: int
    plain: int  # the values of a query or a key that do not turn
    rope: int
    value_size: int

    def __str__(self) -> str:
        return (
            f"[{self.heads} heads of {self.plain}+{self.rope}/{self.value_size}, ranks {self.query_rank}/{self.latent}]"
        )

    @property
    def query_size(self) -> int:
        return self.plain + self.rope

    @property
    def expanded_size(self) -> int:
        """Plain attention has one size for keys and values, and is fastest at a power of two."""
        return max(64, 1 << (max(self.query_size, self.value_size) - 1).bit_length())

    @property
    def absorbed_values(self) -> int:
        """The scratch memory for each token of a step."""
        return absorbed_values(self.heads, self.latent, self.rope)


class LatentKernels:
    """Decode tokens and short prefills attend in the absorbed form, which costs nothing more for a long context.

    That form has two to three times the arithmetic for each pair of a query and a key. So a long prefill first expands
    its context to keys and values, as many heads at a time as the scratch memory holds, for plain attention.
    """

    def __init__(self, selector: Selector, shape: LatentShape, scratch: torch.Tensor) -> None:
        self._shape = shape
        self._scratch = scratch
        self.store_latents = selector.choose(STORE_LATENTS, shape, f"{shape} storing")
        self._attend_absorbed = selector.choose(ATTEND_ABSORBED, shape, f"{shape} absorbed")
        self._expand = selector.choose(EXPAND, shape, f"{shape} expanded")
        self._attend_plainly = selector.choose(ATTEND_EXPANDED, shape, f"[prefill, heads of {shape.expanded_size}]")

    def attend(
        self,
        queries: torch.Tensor,
        heads: LatentHeads,
        cache: torch.Tensor,
        batch: PagedBatch,
        adapters: HeadAdapters | None,
    ) -> torch.Tensor:
        if adapters or not batch.has_long_prefill:  # only the absorbed form takes adapters
            return self._attend_absorbed(queries, heads, cache, batch, adapters, self._scratch)
        out = queries.new_empty(len(queries), self._shape.heads, self._shape.value_size)
        for tokens, part in batch.long_prefills_apart:
            if part.has_long_prefill:
                self._attend_expanded(queries[tokens], heads, cache, part, out[tokens])
            else:
                out[tokens] = self._attend_absorbed(queries[tokens], heads, cache, part, None, self._scratch)
        return out

    def _attend_expanded(
        self, queries: torch.Tensor, heads: LatentHeads, cache: torch.Tensor, batch: PagedBatch, out: torch.Tensor
    ) -> None:
        size = self._shape.expanded_size
        in_order = batch.in_own_pages
        page_count = in_order.page_table.shape[1]
        head_values = 2 * page_count * PAGE_SIZE * size
        rounds = -(-self._shape.heads // (len(self._scratch) // head_values))
        at_once = -(-self._shape.heads // rounds)
        for first in range(0, self._shape.heads, at_once):
            some = slice(first, first + at_once)
            up = heads.up[some]
            pages = self._scratch[: len(up) * head_values].view(2, page_count, PAGE_SIZE, len(up), size)
            wide = self._expand(queries[:, some], heads._replace(up=up), cache, batch, pages)
            attended = self._attend_plainly(wide, pages, None, in_order, Scoring(heads.scale))
            out[:, some] = attended[..., : self._shape.value_size]


def _cache_case(target: Target, shape: LatentShape, runs: Runs) -> tuple[torch.Tensor, PagedBatch]:
    entries = AttentionShape(heads=1, kv_heads=1, head_size=shape.latent + shape.rope)
    cache, _, batch = paged_case(target, entries, runs)
    return cache[:1], batch


def _spoilt_case(target: Target, shape: LatentShape, runs: Runs) -> tuple[torch.Tensor, PagedBatch]:
    """The rest of each request's last page is NaN."""
    cache, batch = _cache_case(target, shape, runs)
    for pages, end in zip(batch.page_table.tolist(), map(sum, runs), strict=True):
        if end % PAGE_SIZE:
            cache[:, pages[end // PAGE_SIZE], end % PAGE_SIZE :] = torch.nan
    return cache, batch


def _rotation(target: Target, shape: LatentShape, runs: Runs) -> torch.Tensor:
    angles = target.random(max(map(sum, runs)), shape.rope // 2).float()
    return torch.stack((angles.cos(), angles.sin()), 1)


def _heads(target: Target, shape: LatentShape, runs: Runs) -> LatentHeads:
    up = target.random(shape.heads, shape.plain + shape.value_size, shape.latent) * shape.latent**-0.5
    return LatentHeads(up, shape.plain, _rotation(target, shape, runs), 1.3 * shape.query_size**-0.5)


def _store_cases(target: Target, shape: LatentShape) -> Cases:
    runs = [(0, 1), (40, 1), (13, 21)]
    cache, batch = _cache_case(target, shape, runs)
    width = (shape.query_rank or shape.heads * shape.query_size) + shape.latent + shape.rope
    query_norm = Norm(target.random(shape.query_rank).float(), 1e-6) if shape.query_rank else None
    latent_norm = Norm(target.random(shape.latent).float(), 1e-5)
    projected = 2 * target.random(len(batch.positions), width)
    yield projected, query_norm, latent_norm, cache, batch, _rotation(target, shape, runs)


def _adapters(target: Target, shape: LatentShape, tokens: int) -> HeadAdapters:
    """Slots of two ranks, one of them DoRA, and one that leaves this layer alone."""
    width = shape.heads * (shape.plain + shape.value_size)

    def part(rank: int, gains: torch.Tensor | None) -> Part:
        down = target.random(rank, shape.latent).float() * shape.latent**-0.5
        return Part(down, target.random(width, rank).float() / (2 * rank**0.5), gains)

    parts = (part(5, None), part(20, 1 + target.random(width).float() / 4), None)
    packed = [pack([[each]], target.dtype, pinned=False) for each in parts]
    data = torch.nn.utils.rnn.pad_sequence([each.data for each in packed], batch_first=True).to(target.device)
    table = torch.cat([each.table for each in packed]).to(target.device)
    layer = LoraLayerWeights(data=data, table=table, widths=(width,), inputs=shape.latent, max_rank=32)
    slots = [(1, 0, NO_ADAPTER, 2)[token % 4] for token in range(tokens)]
    return HeadAdapters(layer, target.ints(tiles_of(slots, at_least=5)))


def _absorbed_cases(target: Target, shape: LatentShape) -> Cases:
    tiles = kernel_module("mla.tiles")
    few = [(0, 1), (64, 1), (200, 1)]
    with_prefills = [(600, 1), (0, 2), (500, tiles.FEW_TOKENS)]
    unsplit = [(70, 1)] + [(index % 20, 1) for index in range(2 * target.gpu.processors)]
    crowded = [(1100, 1)] + [(3, 1)] * (target.gpu.processors // 4)
    batches = [(runs, False) for runs in ([(700, 1)], few, with_prefills, unsplit, crowded)]
    for runs, is_adapted in batches + [(with_prefills, True)] * target.has_adapters:
        cache, batch = _spoilt_case(target, shape, runs)
        tokens = len(batch.positions)
        batch = replace(batch, distinct_rows=tokens == 1)
        queries = target.random(tokens, shape.heads, shape.query_size)
        adapters = _adapters(target, shape, tokens) if is_adapted else None
        scratch = queries.new_full((tokens * shape.absorbed_values,), torch.nan)
        yield queries, _heads(target, shape, runs), cache, batch, adapters, scratch


def _expand_cases(target: Target, shape: LatentShape) -> Cases:
    runs = [(5, 1), (130, 21)]
    cache, batch = _spoilt_case(target, shape, runs)
    prefill = replace(batch, positions=batch.positions[1:].clone(), rows=batch.rows[1:].clone(), decode_tokens=0)
    heads = _heads(target, shape, runs)
    up = heads.up[-2:]
    queries = target.random(len(prefill.positions), shape.heads, shape.query_size)[:, -2:]
    pages = target.random(2, batch.page_table.shape[1], PAGE_SIZE, len(up), shape.expanded_size)
    yield queries, heads._replace(up=up), cache, prefill, pages


def _expanded_attention_cases(target: Target, shape: LatentShape) -> Cases:
    """How many heads there are makes no variant of a prefill kernel."""
    plain = AttentionShape(heads=3, kv_heads=3, head_size=shape.expanded_size)
    for runs in ([(0, 150)], [(423, 300)]):
        cache, _, batch = paged_case(target, plain, runs)
        queries = target.random(len(batch.positions), plain.heads, plain.head_size)
        yield queries, cache, None, batch, Scoring(plain.head_size**-0.5)


def _operation(reference: Any, cases: Any, **options: Any) -> Operation[LatentShape]:
    return Operation("mla", lambda *_: reference, (triton_function("mla", reference.__name__),), cases, **options)


STORE_LATENTS = _operation(store_latents, _store_cases, writes_argument=3)
ATTEND_ABSORBED = _operation(attend_absorbed, _absorbed_cases, reference_fits_graphs=False)
ATTEND_ABSORBED = replace(ATTEND_ABSORBED, kernels=(gluon_function("mla", "attend_absorbed"), *ATTEND_ABSORBED.kernels))
EXPAND = _operation(expand, _expand_cases, writes_argument=4)
ATTEND_EXPANDED: Operation[Any] = replace(ATTENTION, cases=_expanded_attention_cases, reference_fits_graphs=True)
OPERATIONS = (STORE_LATENTS, ATTEND_ABSORBED, EXPAND, ATTEND_EXPANDED)
