"""Attention for a block of tokens that all see each other, as an image's do in Gemma. It needs no kernel of its own."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from smidgen.ops.selection import Run
from smidgen_kernels.attention.reference import Scoring
from smidgen_kernels.paging import PagedBatch, read

# cuDNN, which torch may prefer, makes a plan for each new length, and that takes longer than many layers.
ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True, kw_only=True)
class Block:
    """The end of a block, or all of it. Any earlier part is in the cache."""

    places: slice  # in the step's tokens
    row: int
    positions: range
    _masks: dict[int, torch.Tensor] = field(default_factory=dict)  # by the window, which layers share

    def attend(
        self,
        causal: Run,
        queries: torch.Tensor,
        cache: torch.Tensor,
        cache_scales: torch.Tensor | None,
        batch: PagedBatch,
        scoring: Scoring,
    ) -> torch.Tensor:
        """Like `causal`, whose arguments these are, but for the block's queries alone."""
        own = queries[self.places]
        if scoring.window:
            return self._within_window(own, cache, cache_scales, batch, scoring)
        # Each sees what the block's last token does, so each is a decode at that position.
        as_decodes = PagedBatch(
            positions=batch.positions.new_full((len(own),), self.positions[-1]),
            rows=batch.rows.new_full((len(own),), self.row),
            page_table=batch.page_table,
            page_size=batch.page_size,
            decode_tokens=len(own),
            prefill_starts=batch.rows.new_full((1,), len(own)),
        )
        # A copy, with the alignment that the kernels were compiled for.
        return causal(own.clone(), cache, cache_scales, as_decodes, scoring)

    def _within_window(
        self,
        queries: torch.Tensor,
        cache: torch.Tensor,
        cache_scales: torch.Tensor | None,
        batch: PagedBatch,
        scoring: Scoring,
    ) -> torch.Tensor:
        """Each query's window begins elsewhere, which takes a mask. The keys are few enough to gather."""
        assert scoring.window
        size = batch.page_size
        first = max(self.positions.start + 1 - scoring.window, 0)
        end = self.positions.stop
        pages = batch.page_table[self.row, first // size : -(-end // size)]
        seen = read(cache, cache_scales, pages)[:, first % size : first % size + end - first]
        keys, values = seen.to(queries.dtype).transpose(1, 2)[:, None]
        tokens, heads, head_size = queries.shape
        group = heads // keys.shape[1]
        if scoring.window not in self._masks:
            ages = batch.positions[self.places, None] - torch.arange(first, end, device=queries.device)
            self._masks[scoring.window] = ages < scoring.window
        # The heads of a group become more queries of one head: torch's kernel with a mask has no groups.
        grouped = queries.transpose(0, 1).reshape(1, -1, group * tokens, head_size)
        with sdpa_kernel(ANY_LENGTH):
            mask = self._masks[scoring.window].repeat(group, 1)
            out = F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scoring.scale)
        return out.reshape(heads, tokens, head_size).transpose(0, 1)
