"""A draft head with its KV cache, its state for each row, and its graphs."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from smidgen.contracts.cache import PAGE_SIZE, CacheLayout
from smidgen.contracts.config import MAX_DRAFTS
from smidgen.model.decoder import Decoder
from smidgen.model.forward import ForwardBatch, Hidden, LayerCache
from smidgen.ops import PagedBatch, SamplingTensors
from smidgen.ops.sampling import SAMPLE
from smidgen.ops.selection import REFERENCE
from smidgen.runner.graphs.decode import DecodeSizes
from smidgen.runner.graphs.recording import Recorder
from smidgen.runner.kv_cache import CachePlan
from smidgen.runner.rows import Rows
from smidgen.runner.sampling.sampler import advance, sampling_tensors
from smidgen.runner.transfer import Ints, staged

CHAIN = 1 + MAX_DRAFTS  # a row's last token, and its drafts
_STORE_SIZES = (1, 16, 64, 256)  # beside a longer step, a few launches cost nothing


class StoreColumns(NamedTuple):
    """With an entry for each token of a step, or for each of its runs."""

    rows: Ints
    shift_rows: Ints  # as in `FlatBatch`
    run_rows: Ints
    positions: Ints
    successors: Ints
    run_places: Ints  # of each run's last token, or of its first if it has drafts
    run_has_drafts: Ints


class PassColumns(NamedTuple):
    """With an entry for each request."""

    rows: Ints
    shift_rows: Ints
    positions: Ints
    links: Ints  # the place in `PagedHead.chains` of the token that the pass begins with
    sampling: Sequence[Ints]  # for its first draft


class _Graphs:
    """Runs a function of int32 columns, in the graph of the next size if there is one."""

    def __init__(self, run: Callable[[torch.Tensor], None], padding: list[int], device: torch.device) -> None:
        self._run = run
        self._padding = np.array(padding, np.int32)[:, None]
        self._device = device
        self.sizes: list[int] = []
        self._recorded: dict[int, tuple[torch.Tensor, torch.cuda.CUDAGraph]] = {}

    def record(self, recorder: Recorder | None, sizes: list[int]) -> None:
        self._recorded = {}
        self.sizes = sizes
        for size in reversed(sizes):
            assert recorder
            inputs = torch.from_numpy(self._padded([], size)).to(self._device)
            [graph], _ = recorder.record(partial(self._run, inputs[:, :size]))
            self._recorded[size] = inputs, graph

    def fits(self, count: int) -> bool:
        return bool(self.sizes) and count <= self.sizes[-1]

    def upload(self, columns: Sequence[Ints]) -> torch.Tensor:
        """For `run`. They are padded to a graph's size, if they fit one."""
        count = len(columns[0])
        if not self.fits(count):
            return staged(self._padded(columns, count), self._device).to(self._device, non_blocking=True)[:, :count]
        size = self.sizes[bisect_left(self.sizes, count)]
        inputs, _ = self._recorded[size]
        return inputs.copy_(staged(self._padded(columns, size), self._device), non_blocking=True)[:, :size]

    def run(self, columns: torch.Tensor) -> None:
        if self.fits(size := columns.shape[1]):
            self._recorded[size][1].replay()
        else:
            self._run(columns)

    def _padded(self, columns: Sequence[Ints], size: int) -> np.ndarray:
        """Each starts on 16 bytes, or Triton would compile a variant."""
        padded = self._padding.repeat(-(-size // 4) * 4, 1)
        for line, column in zip(padded, columns, strict=False):
            line[: len(column)] = column
        return padded


class PagedHead:
    def __init__(self, decoder: Decoder, rows: Rows, layout: CacheLayout, most_drafts: int) -> None:
        assert decoder.draft_head
        self.spec, self._head = decoder.draft_head
        self._decoder = decoder
        self._rows = rows
        self._most_drafts = most_drafts
        target = decoder.ops.target
        self._device = target.device
        self.cache_plan = CachePlan(self.spec.caches(decoder.shard, decoder.max_context), layout, target.cache_dtype)
        self.pages: dict[int, torch.Tensor] = {}
        self._uses_graphs = _fits_graphs(decoder)
        order = decoder.vocabulary.head.input_order
        self._natural_order = None if order is None else order.argsort()
        self._no_prefills = rows.accepted.new_zeros(1)

        count = len(rows.accepted)
        new_zeros = partial(torch.zeros, dtype=target.dtype, device=self._device)
        self.chains = rows.accepted.new_zeros(count, CHAIN)
        self._states = new_zeros(count, self.spec.hidden_size)  # of each row's last token that stands
        self._accepted_before = torch.zeros_like(rows.accepted)  # sampling overwrites what a step's positions lack
        held = _STORE_SIZES[-1] * self._uses_graphs
        last, *taps = (new_zeros(held, decoder.spec.hidden_size) for _ in range(1 + len(self.spec.taps)))
        self._held = Hidden(last, tuple(taps))  # where the graphs read a step's hidden states
        self._hidden = self._held

        padding = rows.padding_row
        self._stores = _Graphs(self._store, [padding] * 3 + [0] * 4, self._device)
        self._passes = _Graphs(self._pass, [padding, padding, 0, padding * CHAIN] + [0] * 6, self._device)

    def allocate_cache(
        self, blocks: int, state_slots: int, decode_sizes: DecodeSizes, piecewise_sizes: list[int]
    ) -> None:
        """Replace the KV cache, and the graphs, which hold its address."""
        self._stores.record(None, [])
        self._passes.record(None, [])
        self.pages = self.cache_plan.allocate(blocks, self._device)
        if self._uses_graphs and decode_sizes.independent:
            recorder = Recorder(self._decoder.group, self._rows.padding_row, None)
            most = self.rows_at_once(decode_sizes.verifying[-1])
            self._passes.record(recorder, sorted({min(2**power, most) for power in range(most.bit_length() + 1)}))
            most = self._decoder.ops.target.max_tokens
            self._stores.record(recorder, sorted({min(size, most) for size in _STORE_SIZES}))

    def rows_at_once(self, most_verified: int) -> int:
        """In one pass, whose logits then take no more memory than those of a step with drafts."""
        return max(1, min(self._rows.padding_row, most_verified // max(2, self.spec.block)))

    def store(self, columns: StoreColumns, amend: Callable[[torch.Tensor], None], hidden: Hidden) -> None:
        """After a step's sampling. `amend` gives the successors that only the device knows."""
        count = len(columns.rows)
        uploaded = self._stores.upload(columns)
        amend(uploaded[StoreColumns._fields.index("successors"), :count])
        if self._stores.fits(count):
            held = self._held.first(count)
            for kept, given in zip((held.last, *held.taps), (hidden.last, *hidden.taps), strict=True):
                kept.copy_(given)
        else:
            self._hidden = hidden
        self._stores.run(uploaded)
        self._hidden = self._held

    def draft(self, columns: PassColumns) -> None:
        """One pass, which adds its drafts to the `chains`."""
        self._passes.run(self._passes.upload([*columns[:-1], *columns.sampling]))

    def _store(self, columns: torch.Tensor) -> None:
        rows, shift_rows, run_rows, positions, successors, run_places, run_has_drafts = columns
        hidden = self._hidden.first(len(rows))
        if self._natural_order is not None:
            hidden = hidden._replace(last=hidden.last.index_select(1, self._natural_order))
        positions = positions + self._accepted_before.index_select(0, shift_rows)
        tokens = successors.clamp(0, self._decoder.spec.vocab_size - 1)
        states = self._head.store(hidden, self._batch(tokens, positions, rows, distinct_rows=False))
        standing = run_places.addcmul(run_has_drafts, self._rows.accepted.index_select(0, run_rows))
        self._states[run_rows] = states.index_select(0, standing)
        self._accepted_before.copy_(self._rows.accepted)

    def _pass(self, columns: torch.Tensor) -> None:
        rows, shift_rows, positions, links, *sampling = columns
        shifts = self._rows.accepted.index_select(0, shift_rows)
        tensors = sampling_tensors(sampling)
        advance(tensors, shifts)
        tokens = self.chains.view(-1).index_select(0, links)
        positions = positions + shifts
        if block := self.spec.block:
            positions = (positions[:, None] + _up_to(block, rows)).flatten()
            batch = self._batch(tokens.repeat_interleave(block), positions, rows.repeat_interleave(block), False)
        else:
            batch = self._batch(tokens, positions, rows, distinct_rows=True)
        draw = _Draw(self._decoder, tensors, self.chains, links, wanted=self._most_drafts if block else 1)
        self._states[rows] = self._head.draft(self._states.index_select(0, rows), batch, draw)

    def _batch(
        self, tokens: torch.Tensor, positions: torch.Tensor, rows: torch.Tensor, distinct_rows: bool
    ) -> ForwardBatch:
        table = self._rows.page_tables[0]
        # The references read where the decode tokens end. A graph has none of them, and saves the launch.
        no_prefills = self._no_prefills if self._uses_graphs else rows.new_full((1,), len(rows))
        paged = PagedBatch(positions, rows, table, PAGE_SIZE, len(rows), no_prefills, distinct_rows)
        caches = [LayerCache((pages,), paged) for pages in self.pages.values()]
        return ForwardBatch(tokens=tokens, positions=positions, caches=caches)


class _Draw:
    """Draws with the request's own noise, so that a draft is often what the model will draw."""

    def __init__(
        self, decoder: Decoder, tensors: SamplingTensors, chains: torch.Tensor, links: torch.Tensor, *, wanted: int
    ) -> None:
        self.wanted = wanted
        self._decoder = decoder
        self._tensors = tensors
        self._chains = chains.view(-1)
        self._links = links
        self._drawn = 0

    def __call__(self, logits: torch.Tensor | None, count: int = 1) -> torch.Tensor:
        tensors = self._tensors
        links = self._links
        if count > 1 or self._drawn:
            aheads = (self._drawn + _up_to(count, links)).repeat(len(links))
            tensors = SamplingTensors(*(column.repeat_interleave(count) for column in tensors))
            advance(tensors, aheads)
            links = links.repeat_interleave(count) + aheads
        self._drawn += count
        group = self._decoder.group
        tokens = torch.empty_like(links) if group.rank else self._decoder.ops.sample(logits, tensors)
        tokens.clamp_(min=0)  # an invalid one is only a bad draft
        group.broadcast(tokens)
        self._chains[1:][links] = tokens
        return tokens


def _fits_graphs(decoder: Decoder) -> bool:
    """On every rank. Unlike a model's graphs, these sample, which the reference does on the host."""
    group = decoder.group
    samples_on_host = REFERENCE in decoder.ops.selector.chosen[SAMPLE.name]
    return bool(group.smallest(int(decoder.ops.fit_cuda_graphs and group.fits_cuda_graphs and not samples_on_host)))


def _up_to(count: int, like: torch.Tensor) -> torch.Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)
