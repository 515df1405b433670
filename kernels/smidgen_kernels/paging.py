"""Where a step's tokens lie in the KV cache. A layer's cache is [2, pages, page size, KV heads, head size]."""

from dataclasses import dataclass
from functools import cached_property

import torch


@dataclass(frozen=True)
class PagedBatch:
    """First come `singles` tokens of one request each, then chunks: runs of consecutive tokens of one request."""

    positions: torch.Tensor  # int32 [tokens]
    rows: torch.Tensor  # int32 [tokens]: the row of the page table that each token's request has
    page_table: torch.Tensor  # int32 [rows, pages of the longest request]
    page_size: int
    singles: int
    chunk_starts: torch.Tensor  # int32 [chunks + 1], ending in the number of tokens

    @cached_property
    def slots(self) -> torch.Tensor:
        """Each token's place among a cache's pages * page size."""
        pages = self.page_table[self.rows, self.positions // self.page_size]
        return pages.long() * self.page_size + self.positions % self.page_size
