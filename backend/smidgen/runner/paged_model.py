"""A decoder with its KV cache and its graphs. A model and its draft model each have one, over the same rows."""

from dataclasses import replace

import torch

from smidgen.contracts.cache import PAGE_SIZE, CacheLayout
from smidgen.contracts.step import LAST_SAMPLED
from smidgen.model.decoder import Decoder
from smidgen.model.forward import Cut, ForwardBatch, Hidden, LayerCache, Recurrent
from smidgen.model.images import ImageBatch
from smidgen.model.lora import LoraBatch
from smidgen.model.vision.spec import VisionSpec
from smidgen.ops import Accepted, PagedBatch, Plan, Span, StateBatch
from smidgen.runner.adapters import Adapters
from smidgen.runner.attention_plans import AttentionPlanner
from smidgen.runner.batch import FlatBatch
from smidgen.runner.graphs.decode import DecodeGraphs, DecodeSizes
from smidgen.runner.graphs.piecewise import PiecewiseGraphs
from smidgen.runner.graphs.planned import PlannedGraphs, planned_graph_sizes
from smidgen.runner.graphs.recording import GraphInputs, Recorder
from smidgen.runner.images.graph_inputs import ImageInputs, image_graph_sizes
from smidgen.runner.kv_cache import CachePlan
from smidgen.runner.rows import Rows
from smidgen.runner.states import StatePlan
from smidgen.runner.transfer import upload


class PagedModel:
    def __init__(
        self,
        decoder: Decoder,
        rows: Rows,
        layout: CacheLayout,
        *,
        adapters: Adapters | None = None,
        most_drafts: int = 0,
    ) -> None:
        self.decoder = decoder
        self._rows = rows
        self._adapters = adapters
        self._device = decoder.ops.target.device
        needs = decoder.spec.caches(decoder.shard, decoder.max_context)
        self.cache_plan = CachePlan(needs, layout, decoder.ops.target.cache_dtype)
        self.state_plan = StatePlan(needs, decoder.ops.target.dtype, most_drafts)
        self._recurrent = {cache: mixer for mixer, cache in decoder.mixers if isinstance(mixer, Recurrent)}
        self.taps: tuple[int, ...] = ()  # set before the cache is allocated, since the graphs keep them
        self.has_rope_offsets = (
            bool(rows.short_context) and rows.short_context == decoder.spec.short_context
        )  # likewise
        self.vision: VisionSpec | None = None  # likewise, if steps with its images are to be recorded
        # A graph pads its step, so either all ranks use them or none.
        group = decoder.group
        self.uses_graphs = bool(group.smallest(int(decoder.ops.fit_cuda_graphs and group.fits_cuda_graphs)))
        self.planner = AttentionPlanner.of(decoder)
        self._no_prefills = torch.zeros(1, dtype=torch.int32, device=self._device)
        self.pages: dict[int, torch.Tensor] = {}  # by layer, counting only those that keep something
        self._tensors: list[tuple[torch.Tensor, ...]] = []  # each layer's pages or state
        self._decode_graphs: DecodeGraphs | None = None
        self._planned_graphs: PlannedGraphs | None = None
        self._piecewise_graphs: PiecewiseGraphs | None = None
        self._image_graphs: tuple[PiecewiseGraphs, ImageInputs] | None = None
        self.tokens = self._no_prefills  # of the last batch, as they were amended

    def allocate_cache(
        self, blocks: int, state_slots: int, decode_sizes: DecodeSizes, piecewise_sizes: list[int]
    ) -> None:
        """Replace the KV cache, and the graphs, which hold its address."""
        self._decode_graphs = None
        self._planned_graphs = None
        self._piecewise_graphs = None
        self._image_graphs = None
        self.pages = self.cache_plan.allocate(blocks, self._device)
        states = self.state_plan.allocate(state_slots, self._device)
        self._tensors = [states.get(layer) or (self.pages[layer],) for layer in range(len(states) + len(self.pages))]
        if not self.uses_graphs:
            return
        slots = self._adapters.slots if self._adapters else None
        recorder = Recorder(self.decoder.group, self._rows.padding_row, slots)
        is_whole = bool(self.planner and self.planner.plans_every_mixer)
        # These come first, since the results that the others keep would split the pool's large blocks.
        if piecewise_sizes and not is_whole:
            self._piecewise_graphs = PiecewiseGraphs(
                self._around_cores, self.decoder, recorder, sizes=piecewise_sizes, taps=len(self.taps)
            )
        if piecewise_sizes and self.vision:
            self._image_graphs = self._record_images(self.vision, recorder, image_graph_sizes(piecewise_sizes))
        decoding = decode_sizes.independent + decode_sizes.verifying
        if self.planner and (sizes := planned_graph_sizes(decoding, piecewise_sizes if is_whole else [])):
            self._planned_graphs = PlannedGraphs(
                self._decode, recorder, self.planner.shape, sizes=sizes, most_decodes=max(decoding, default=0)
            )
        if any(decode_sizes):
            self._decode_graphs = DecodeGraphs(self._decode, recorder, decode_sizes)

    def has_decode_graph(self, tokens: int, *, is_independent: bool) -> bool:
        return bool(self._decode_graphs and self._decode_graphs.size_for(tokens, is_independent))

    def forward(self, batch: FlatBatch) -> Hidden:
        """A graph's result lasts only until the next batch."""
        count = len(batch.tokens)
        spans = self.planner.spans(batch) if self.planner else []
        if not batch.images and (hidden := self._in_one_graph(batch, spans)):
            return hidden
        tokens, positions, rows, prefill_starts = upload(
            self._device, batch.tokens, batch.positions, batch.rows, batch.prefill_starts
        )
        self.tokens = tokens
        if batch.amend:
            batch.amend(tokens, positions)
        if batch.shift_rows is not None:
            positions = self._shifted(positions, *upload(self._device, batch.shift_rows))
        table = self._rows.page_tables[0]
        paged = PagedBatch(
            positions, rows, table, PAGE_SIZE, batch.decode_tokens, prefill_starts, prefills=batch.prefills
        )
        if self.planner and (spans or batch.decode_tokens < count):
            paged = replace(paged, plan=self.planner.plan(batch, spans, self._device))
        states = None
        if self._rows.state_slots is not None:
            states = StateBatch(self._rows.state_slots, *upload(self._device, *batch.pieces()))
        caches = self._caches(paged, states)
        slots = batch.adapter_slots
        lora = self._adapters.for_layers(slots) if self._adapters and slots else None
        graphs = self._filled_image_graphs(batch.images, count) if batch.images else self._piecewise_graphs
        if graphs and graphs.fits(count):
            with_lora = [cache._replace(lora=lora) for cache in caches] if lora else caches
            return graphs.run(tokens, with_lora, slots)
        return self._run(tokens, caches, lora, images=batch.images)

    def absorb(self, accepted: Accepted) -> None:
        """Has each recurrent state take in the tokens that a step with drafts left standing."""
        for layer, mixer in self._recurrent.items():
            mixer.absorb(self._tensors[layer], accepted)

    def _in_one_graph(self, batch: FlatBatch, spans: list[Span]) -> Hidden | None:
        plain = self._decode_graphs
        planned = self._planned_graphs
        count = len(batch.tokens)
        only_decodes = batch.decode_tokens == count
        size = plain.size_for(count, batch.is_independent) if plain and only_decodes else None
        if planned and self.planner and (spans or not size) and (only_decodes or self.planner.plans_every_mixer):
            planned_size = planned.size_for(batch)
            if planned_size and (not size or self.planner.pays(spans, planned_size - size)):
                self.tokens = planned.tokens
                return planned.run(batch, spans)
        if plain and size:
            self.tokens = plain.tokens
            return plain.run(batch)
        return None

    def _record_images(
        self, vision: VisionSpec, recorder: Recorder, sizes: list[int]
    ) -> tuple[PiecewiseGraphs, ImageInputs]:
        images = ImageInputs(vision, sizes[-1], self.decoder.ops.target.dtype, self._device)

        def around_cores(inputs: GraphInputs, lora: LoraBatch | None, cut: Cut) -> Hidden:
            caches = self._all_decoding(inputs.positions, inputs.rows, False)
            return self._run(inputs.tokens, caches, lora, cut, images.to_record(len(inputs.tokens)))

        return PiecewiseGraphs(around_cores, self.decoder, recorder, sizes=sizes, taps=len(self.taps)), images

    def _filled_image_graphs(self, images: ImageBatch, tokens: int) -> PiecewiseGraphs | None:
        if not self._image_graphs:
            return None
        graphs, inputs = self._image_graphs
        if graphs.fits(tokens):
            inputs.fill(images)
        return graphs

    def _shifted(self, positions: torch.Tensor, shift_rows: torch.Tensor) -> torch.Tensor:
        return positions + self._rows.accepted.index_select(0, shift_rows)

    def _decode(
        self, inputs: GraphInputs, is_independent: bool, lora: LoraBatch | None, plan: Plan | None = None
    ) -> Hidden:
        positions = inputs.positions if is_independent else self._shifted(inputs.positions, inputs.shift_rows)
        return self._run(inputs.tokens, self._all_decoding(positions, inputs.rows, is_independent, plan), lora)

    def _around_cores(self, inputs: GraphInputs, lora: LoraBatch | None, cut: Cut) -> Hidden:
        """The true runs are not known here, and only the cores need them."""
        return self._run(inputs.tokens, self._all_decoding(inputs.positions, inputs.rows, False), lora, cut)

    def _all_decoding(
        self, positions: torch.Tensor, rows: torch.Tensor, distinct_rows: bool, plan: Plan | None = None
    ) -> list[LayerCache]:
        table = self._rows.page_tables[0]
        paged = PagedBatch(positions, rows, table, PAGE_SIZE, len(rows), self._no_prefills, distinct_rows, plan=plan)
        slots = self._rows.state_slots
        states = None if slots is None else StateBatch(slots, self._no_prefills, self._no_prefills[:0])
        return self._caches(paged, states)

    def _caches(self, paged: PagedBatch, states: StateBatch | None) -> list[LayerCache]:
        """`paged` has the first group's page table."""
        by_group = [paged, *(replace(paged, page_table=table) for table in self._rows.page_tables[1:])]
        layers = zip(self._tensors, self.cache_plan.group_of_layer, strict=True)
        return [LayerCache(tensors, by_group[group], states) for tensors, group in layers]

    def _run(
        self,
        tokens: torch.Tensor,
        caches: list[LayerCache],
        lora: LoraBatch | None,
        cut: Cut | None = None,
        images: ImageBatch | None = None,
    ) -> Hidden:
        paged = caches[0].batch
        rope_positions = None
        if self.has_rope_offsets:
            rope_positions = paged.positions + self._rows.rope_offsets.index_select(0, paged.rows)
        batch = ForwardBatch(
            tokens=torch.where(tokens == LAST_SAMPLED, self._rows.last_tokens.index_select(0, paged.rows), tokens),
            positions=paged.positions,
            caches=caches,
            rope_positions=rope_positions,
            images=images,
            lora=lora,
            taps=self.taps,
            cut=cut,
        )
        return self.decoder.forward(batch)
