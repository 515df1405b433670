"""A decoder with its KV cache and its graphs. A model and its draft model each have one, over the same rows."""

import numpy as np
import torch

from smidgen.model.adapter_slots import Adapting
from smidgen.model.decoder import Attend, Decoder
from smidgen.ops import PagedBatch
from smidgen.runner.adapters import Adapters
from smidgen.runner.decode_graphs import Amend, DecodeGraphs, shift_rows_of
from smidgen.runner.prompt_graphs import PromptGraphs
from smidgen.runner.recording import Recorder
from smidgen.runner.transfer import upload
from smidgen.step import LAST_SAMPLED, PAGE_SIZE, SCRATCH_PAGE, Step


class Rows:
    """What a forward pass needs to know of each running request. The last row belongs to a graph's padding."""

    def __init__(self, outcomes: torch.Tensor, max_context: int, short_context: int | None) -> None:
        last_tokens, self.accepted = outcomes  # as the sampler keeps them
        self.last_tokens, self.short_context = last_tokens, short_context
        self.padding_row = len(last_tokens) - 1
        self.page_table = last_tokens.new_full((len(last_tokens), -(-max_context // PAGE_SIZE)), SCRATCH_PAGE)
        self.rotation_offsets = torch.zeros_like(last_tokens)  # what positions are moved by in the rotation tables

    def begin(self, step: Step) -> None:
        device = self.page_table.device
        if step.admitted and self.short_context:
            offsets = {admission.row: self.short_context * admission.is_long for admission in step.admitted}
            rows, amounts = upload(device, list(offsets), list(offsets.values()))
            self.rotation_offsets[rows] = amounts
        if step.new_pages:
            rows, indexes, pages = upload(device, *(step.new_pages[column::3] for column in range(3)))
            self.page_table[rows, indexes] = pages


class PagedModel:
    def __init__(self, decoder: Decoder, rows: Rows, adapters: Adapters | None = None) -> None:
        self.decoder, self._rows, self._adapters = decoder, rows, adapters
        self._device, group = decoder.ops.target.device, decoder.group
        # A graph pads its step, so either all ranks use them or none.
        self.uses_graphs = bool(group.smallest(int(decoder.ops.fit_cuda_graphs and group.fits_cuda_graphs)))
        self._no_chunks = torch.zeros(1, dtype=torch.int32, device=self._device)
        self._caches: list[torch.Tensor] = []
        self._decode_graphs: DecodeGraphs | None = None
        self._prompt_graphs: PromptGraphs | None = None
        self.tokens = self._no_chunks  # of the last step, as they were amended

    @property
    def kv_bytes_per_token(self) -> int:
        spec, kv_heads = self.decoder.spec, len(self.decoder.shard.kv_heads)
        return 2 * len(spec.layers) * kv_heads * spec.head_size * self.decoder.ops.target.cache_dtype.itemsize

    def allocate_cache(self, pages: int, decode_sizes: dict[bool, list[int]], prompt_sizes: list[int]) -> None:
        """Replace the KV cache, and the graphs, which hold its address."""
        decoder, self._decode_graphs, self._prompt_graphs = self.decoder, None, None
        shape = (2, pages + 1, PAGE_SIZE, len(decoder.shard.kv_heads), decoder.spec.head_size)
        dtype = decoder.ops.target.cache_dtype
        self._caches = [torch.empty(shape, dtype=dtype, device=self._device) for _ in decoder.layers]
        for cache in self._caches:
            cache[:, SCRATCH_PAGE].zero_()  # steps that are only timed read all of it
        if not self.uses_graphs:
            return
        padding_row, recorder = self._rows.padding_row, Recorder()
        slots = self._adapters.slots if self._adapters else None
        if prompt_sizes:  # first, since the results that decode graphs keep would split the pool's large blocks
            self._prompt_graphs = PromptGraphs(
                self._around_attention, decoder, self._caches, prompt_sizes, padding_row, recorder, slots
            )
        if any(decode_sizes.values()):
            self._decode_graphs = DecodeGraphs(self._decode, self._device, decode_sizes, padding_row, recorder, slots)

    def has_decode_graph(self, tokens: int, is_independent: bool) -> bool:
        return self._decode_graphs is not None and self._decode_graphs.fits(tokens, is_independent)

    def forward(
        self, step: Step, is_independent: bool, slots: list[int] | None = None, amend: Amend | None = None
    ) -> torch.Tensor:
        """Each token's hidden state. Runs are independent if none reads a key that another one writes."""
        singles = step.counts.count(1)
        if self._decode_graphs and singles == len(step.rows) and self._decode_graphs.fits(singles, is_independent):
            self.tokens = self._decode_graphs.tokens
            return self._decode_graphs.run(step, is_independent, slots, amend)
        firsts = np.cumsum([0, *step.counts])
        host_positions = np.arange(firsts[-1]) + np.repeat(step.starts - firsts[:-1], step.counts)
        tokens, positions, rows, chunk_starts = upload(
            self._device, step.tokens, host_positions, np.repeat(step.rows, step.counts), firsts[singles:]
        )
        self.tokens = tokens
        if amend:
            amend(tokens, positions)
        if step.drafts and any(step.drafts.unsettled):
            [shift_rows] = upload(self._device, shift_rows_of(step, len(tokens), self._rows.padding_row))
            positions = positions + self._rows.accepted.index_select(0, shift_rows)
        batch = PagedBatch(positions, rows, self._rows.page_table, PAGE_SIZE, singles, chunk_starts)
        if self._prompt_graphs and self._prompt_graphs.fits(len(tokens)):
            return self._prompt_graphs.run(tokens, batch, slots)
        return self._run(tokens, batch, self._adapters.for_layers(slots) if self._adapters and slots else None)

    def _decode(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        rows: torch.Tensor,
        shift_rows: torch.Tensor | None,
        adapting: Adapting | None,
    ) -> torch.Tensor:
        if shift_rows is not None:
            positions = positions + self._rows.accepted.index_select(0, shift_rows)
        batch = PagedBatch(
            positions, rows, self._rows.page_table, PAGE_SIZE, len(tokens), self._no_chunks, shift_rows is None
        )
        return self._run(tokens, batch, adapting)

    def _around_attention(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        rows: torch.Tensor,
        adapting: Adapting | None,
        attend: Attend,
    ) -> torch.Tensor:
        """The true runs are not known here, and only attention needs them."""
        batch = PagedBatch(positions, rows, self._rows.page_table, PAGE_SIZE, len(tokens), self._no_chunks)
        return self._run(tokens, batch, adapting, attend)

    def _run(
        self, tokens: torch.Tensor, batch: PagedBatch, adapting: Adapting | None, attend: Attend | None = None
    ) -> torch.Tensor:
        tokens = torch.where(tokens == LAST_SAMPLED, self._rows.last_tokens.index_select(0, batch.rows), tokens)
        rotation_rows = batch.positions
        if self._rows.short_context and self._rows.short_context == self.decoder.spec.short_context:
            rotation_rows = rotation_rows + self._rows.rotation_offsets.index_select(0, batch.rows)
        return self.decoder.forward(tokens, batch, rotation_rows, self._caches, adapting, attend)
