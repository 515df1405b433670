"""Which steps' attention follows a plan, and what the plan can read once for many tokens."""

from collections import defaultdict
from typing import NamedTuple

import torch

from smidgen.contracts.cache import PAGE_SIZE
from smidgen.model.decoder import Decoder
from smidgen.model.layers.attention import Attention
from smidgen.ops import Plan, PlanShape, Span, make_plan, spans_of
from smidgen.runner.batch import FlatBatch
from smidgen.runner.transfer import upload

_LEAST_SAVED = 2**24  # values of keys. Reading fewer again takes less time than a plan's further kernels
_SAVED_FOR_PADDING = 2**19  # likewise, for each token more that a graph computes


class AttentionPlanner(NamedTuple):
    """Graphs pad their steps, so what decides between them is the same on all ranks."""

    shape: PlanShape
    key_values: int  # of one position in one layer, on the rank that has the fewest
    plans_every_mixer: bool  # then no kernel depends on a step's runs, and one graph can hold a step with prefills

    @classmethod
    def of(cls, decoder: Decoder) -> "AttentionPlanner | None":
        shapes = [mixer.plan_shape if isinstance(mixer, Attention) else None for mixer, _ in decoder.mixers]
        shape = next(filter(None, shapes), None)
        key_values = decoder.group.smallest(shape.kv_heads * shape.head_size if shape else 0)
        plans_every_mixer = bool(decoder.group.smallest(int(set(shapes) == {shape})))
        return cls(shape, key_values, plans_every_mixer) if shape and key_values else None

    @property
    def least_saved(self) -> int:
        """The fewest keys for which a step that only decodes follows a plan."""
        return -(-_LEAST_SAVED // self.key_values)

    def spans(self, batch: FlatBatch) -> list[Span]:
        """Of the prefixes that requests share, and of the context of each run with drafts."""
        if batch.is_independent and not batch.shared:
            return []
        decodes = batch.decode_tokens
        positions = batch.positions[:decodes]
        if positions.sum() < self.least_saved:
            return []
        tokens_of = defaultdict[int, list[int]](list)
        for token, row in enumerate(batch.rows[:decodes].tolist()):
            tokens_of[row].append(token)
        prefixes = [([token for row in rows for token in tokens_of.get(row, ())], end) for rows, end in batch.shared]
        if len(tokens_of) < decodes:
            page_starts = (positions - positions % PAGE_SIZE).tolist()
            runs = (tokens for tokens in tokens_of.values() if len(tokens) > 1)
            prefixes += [(tokens, min(map(page_starts.__getitem__, tokens))) for tokens in runs]
        return spans_of(prefixes)

    def pays(self, spans: list[Span], more_padding: int) -> bool:
        """In a step that only decodes, where the graph with a plan has that much more than the one without."""
        for_padding = max(more_padding, 0) * _SAVED_FOR_PADDING // self.key_values
        return sum(span.saved for span in spans) >= self.least_saved + for_padding

    def plan(self, batch: FlatBatch, spans: list[Span], device: torch.device) -> Plan:
        slots, lists = make_plan(self.shape, batch.positions, batch.prefill_starts.tolist(), spans)
        return Plan(self.shape, slots, *upload(device, *lists))
