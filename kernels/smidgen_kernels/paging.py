"""Where a step's tokens lie in the KV cache. A layer's cache is [2, pages, page size, KV heads, head size].

Latent attention has 1 in place of the 2, since its entries are both keys and values.

An FP8 (e4m3) cache comes with scales, float32 [2, KV heads]: a stored value times its scale is the true one. Any other
has None. A slot that no token has been written to may hold anything, even NaNs. So may a page that lies wholly
behind the window of a run's first token.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from smidgen_kernels.attention_plan import Plan

LARGEST_FP8 = 448.0
LONG_PREFILL = 256  # tokens. From about here, expanding a context of latents takes less than it saves


class Prefill(NamedTuple):
    """As the host knows it."""

    position: int  # of its first token
    tokens: int


@dataclass(frozen=True)
class PagedBatch:
    """First come `decode_tokens`, which each stand alone, then prefills: runs of consecutive tokens of one request."""

    positions: torch.Tensor  # int32 [tokens]
    rows: torch.Tensor  # int32 [tokens]: the row of the page table that each token's request has
    page_table: torch.Tensor  # int32 [rows, pages of the longest request]
    page_size: int
    decode_tokens: int
    prefill_starts: torch.Tensor  # int32 [prefills + 1], ending in the number of tokens
    # It has no prefill, and all earlier keys of its contexts were written before the step. Padding may share a row.
    distinct_rows: bool = False
    prefills: tuple[Prefill, ...] = ()  # without them, none counts as long
    plan: Plan | None = None  # for the layers of its shape. Those then heed neither `decode_tokens` nor the prefills

    @cached_property
    def slots(self) -> torch.Tensor:
        """Each token's place among a cache's pages * page size."""
        pages = self.page_table[self.rows, self.positions // self.page_size]
        return pages.long() * self.page_size + self.positions % self.page_size

    @cached_property
    def has_long_prefill(self) -> bool:
        return any(prefill.tokens >= LONG_PREFILL for prefill in self.prefills)

    @cached_property
    def long_prefills_apart(self) -> list[tuple[slice, "PagedBatch"]]:
        """A batch for each long prefill and for each stretch between them, with the tokens that it has of this one."""
        starts = list(accumulate((prefill.tokens for prefill in self.prefills), initial=self.decode_tokens))
        long = [index for index, prefill in enumerate(self.prefills) if prefill.tokens >= LONG_PREFILL]
        cuts = [0, *(cut for index in long for cut in (index, index + 1)), len(self.prefills)]
        parts = []
        start = 0
        for first, last in pairwise(cuts):
            tokens = slice(start, starts[last])
            if tokens.start < tokens.stop:
                part = replace(
                    self,
                    positions=self.positions[tokens].clone(),  # for the alignment that kernels were compiled for
                    rows=self.rows[tokens].clone(),
                    decode_tokens=starts[first] - start,
                    prefill_starts=self.prefill_starts[first : last + 1] - start,
                    prefills=self.prefills[first:last],
                )
                parts.append((tokens, part))
            start = tokens.stop
        return parts

    @cached_property
    def in_own_pages(self) -> "PagedBatch":
        """A batch of one prefill, for a cache that has only that request's pages, in order."""
        [(position, tokens)] = self.prefills
        pages = torch.arange(-(-(position + tokens) // self.page_size), dtype=torch.int32, device=self.rows.device)
        return replace(self, rows=torch.zeros_like(self.rows), page_table=pages[None])


def as_stored(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """[2, ..., KV heads, head size] in FP8. Large values saturate, but an infinity is a fault, so it becomes a NaN."""
    scaled = values.float() * scales.reciprocal().view(2, *[1] * (values.dim() - 3), -1, 1)
    return (scaled.clamp(-LARGEST_FP8, LARGEST_FP8) + values * 0).to(torch.float8_e4m3fn)


def store(cache: torch.Tensor, scales: torch.Tensor | None, batch: PagedBatch, values: torch.Tensor) -> None:
    """Write the step's keys and values, [2, tokens, KV heads, head size]."""
    stored = values.to(cache.dtype) if scales is None else as_stored(values, scales)
    cache.view(torch.uint8).flatten(1, 2)[:, batch.slots] = stored.view(torch.uint8)  # torch cannot index FP8


def read(cache: torch.Tensor, scales: torch.Tensor | None, pages: torch.Tensor) -> torch.Tensor:
    """These pages' true keys and values, in float32: [2, their slots, KV heads, head size]."""
    values = cache.view(torch.uint8).index_select(1, pages).view(cache.dtype).flatten(1, 2).float()
    return values if scales is None else values.mul_(scales[:, None, :, None])
