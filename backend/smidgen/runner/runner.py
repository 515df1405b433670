"""Runs steps on one rank's device. `forward` and `sample` queue a step's work and return at once."""

from collections.abc import Sequence
from functools import partial

import torch

from smidgen.contracts.cache import PAGE_SIZE, CacheLayout
from smidgen.contracts.step import PrefillCosts, Step, StepCosts
from smidgen.model.decoder import Decoder
from smidgen.model.forward import Hidden
from smidgen.model.vision.families import TextOnly
from smidgen.ops import Accepted
from smidgen.runner.adapters import Adapters
from smidgen.runner.batch import Amend, FlatBatch
from smidgen.runner.graphs.decode import DecodeSizes, verifying_sizes
from smidgen.runner.host_cache.copies import HostCache
from smidgen.runner.images.steps import Images
from smidgen.runner.kv_cache import draft_layout
from smidgen.runner.paged_model import PagedModel
from smidgen.runner.pooler import Pooler
from smidgen.runner.rows import Rows
from smidgen.runner.sampling.filters import AwaitMasks
from smidgen.runner.sampling.results import Logprobs, PendingResult, Sampled
from smidgen.runner.sampling.sampler import Sampler, Verification
from smidgen.runner.speculation.draft_model import DraftModel
from smidgen.runner.speculation.drafter import Cached, Drafted, Drafter
from smidgen.runner.speculation.head_drafter import HeadDrafter
from smidgen.runner.speculation.paged_head import PagedHead
from smidgen.runner.transfer import Download, upload

SCORED_AT_ONCE = 128  # bounds the logits that prompt log-probabilities need


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        layout: CacheLayout,
        *,
        max_batch_size: int,
        adapters: Adapters | None = None,
        most_drafts: int = 0,
        most_verified: int = 0,
        draft: Decoder | None = None,
    ) -> None:
        """`most_verified` bounds the decode tokens of a step with drafts."""
        spec = decoder.spec
        self.decoder = decoder
        self.layout = layout
        self.max_batch_size = max_batch_size
        self.adapters = adapters
        self.most_drafts = most_drafts
        self.most_verified = most_verified
        self.draft_model = draft.spec if draft else None  # only on rank 0
        self.draft_head = decoder.draft_head.spec if decoder.draft_head else None
        self.device = decoder.ops.target.device
        self.group = decoder.group
        self._sampler = Sampler(decoder.ops, max_batch_size, 0 if spec.pooling else spec.vocab_size)
        self._pooler = Pooler(decoder, max_batch_size) if spec.pooling else None
        self._rows = Rows(
            self._sampler.outcomes,
            layout,
            max_context=decoder.max_context,
            short_context=spec.short_context,
            has_state=spec.has_state,
        )
        self.model = PagedModel(decoder, self._rows, layout, adapters=adapters, most_drafts=most_drafts)
        self.drafter: Drafter | None = None
        if draft:
            draft_model = PagedModel(draft, self._rows, draft_layout(layout))
            self.drafter = DraftModel(draft_model, self._rows, self._sampler, spec.vocab_size)
        elif decoder.draft_head:
            head = PagedHead(decoder, self._rows, draft_layout(layout), most_drafts)
            self.drafter = HeadDrafter(head, decoder, self._rows, self._sampler, most_verified)
        self.model.taps = self.drafter.taps if self.drafter else ()
        if most_verified and self.group.rank == 0:
            _ = decoder.ops.accept  # its self-test must not wait for the first draft
        self.blocks = 0  # of the KV cache
        self.state_slots = 0
        self.host_cache: HostCache | None = None
        self.images: Images | None = None
        self.text_only = TextOnly()  # without them
        self._verifying: tuple[torch.Tensor, torch.Tensor] | None = None  # the rows and starts of runs with drafts
        self.costs: StepCosts | None = None  # for speculation, once they have been measured
        self.prefill_costs: PrefillCosts | None = None  # likewise, where prompts are chunked by their delay
        self.hidden = Hidden(torch.empty(0))  # of the last step's tokens
        self._batch = FlatBatch.decoding([], [], [])  # likewise
        self._drafted_inputs = Download()

    @property
    def models(self) -> list[Cached]:
        return [self.model, self.drafter.model] if self.drafter else [self.model]

    @property
    def draft_context(self) -> int:
        return self.drafter.context if self.drafter else 0

    @property
    def most_sampled(self) -> int:
        return max(self.max_batch_size, self.most_verified)

    @property
    def block_bytes(self) -> int:
        return sum(model.cache_plan.block_bytes for model in self.models)

    @property
    def cache_bytes(self) -> int:
        return self.blocks * self.block_bytes + self.state_slots * self.model.state_plan.slot_bytes

    def take_images(self, images: Images | TextOnly) -> None:
        """Before the cache is allocated."""
        if isinstance(images, Images):
            self.images = images
            self.model.has_rope_offsets |= bool(images.spec.rope_sections)
        else:
            self.images = None
            self.text_only = images
        is_causal = self.images and not self.images.spec.images.is_bidirectional  # or the cores would need its blocks
        self.model.vision = self.images.spec if self.images and is_causal else None
        if self.adapters:
            encoder = self.images.encoder if self.images else None
            self.adapters.for_tower = encoder.adapters if encoder else None

    def allocate_cache(
        self, blocks: int, state_slots: int, decode_sizes: list[int], piecewise_sizes: list[int]
    ) -> None:
        """Replace the KV caches, and the graphs, which hold their addresses."""
        self.hidden = Hidden(torch.empty(0))
        self.blocks = blocks
        self.state_slots = state_slots

        def up_to(most: int) -> list[int]:
            return sorted({min(size, most) for size in decode_sizes} - {0})

        verifying = verifying_sizes(up_to(self.most_verified), 1 + self.most_drafts)
        sizes = DecodeSizes(up_to(self.max_batch_size), verifying)
        self.model.allocate_cache(blocks, state_slots, sizes, piecewise_sizes)
        if self.drafter:
            drafting = up_to(min(self.max_batch_size, self.most_verified // 2))
            self.drafter.model.allocate_cache(blocks, 0, DecodeSizes(drafting, verifying), piecewise_sizes)

    def forward(self, step: Step) -> None:
        if self.host_cache:
            self.host_cache.begin(step)
        for admission in step.admitted if self.group.rank == 0 and not self._pooler else ():
            self._sampler.admit(admission)
        self._rows.begin(step)
        for source, destination in step.state_copies:
            self.model.state_plan.copy(source, destination)
        self._verifying = self._runs_with_drafts(step) if self.decoder.spec.has_state else None
        batch = self._batch = FlatBatch.of(step, self._rows.padding_row)
        if self.adapters:
            self.adapters.begin(step)
            batch.adapter_slots = self.adapters.slots_of(step)
        if self.images:
            batch.images = self.images.begin(step, self._rows.rope_offsets)
        # A new request may share a page whose last key this very step writes.
        may_share = step.admitted and any(start % PAGE_SIZE == PAGE_SIZE - 1 for start in step.starts)
        batch.is_independent = not (step.drafts or may_share)
        drafted = self.drafter.propose(step) if self.drafter else None
        if step.drafts and step.drafts.previous:
            batch.amend = self._with_drafts(drafted, step.drafts.are_masked)
        self.hidden = self.model.forward(batch)
        batch.images = None  # or their features would be held until the next step

    def sample(self, step: Step, masks: AwaitMasks | None = None) -> PendingResult:
        """Follows `forward` of the same step."""
        if self._pooler:
            return self._pooler.pool(step, self._batch, self.hidden.last)
        scores = self._score(step) if step.scored else None
        sampled = self._draw(step, masks) if step.sampled else None
        pending = PendingResult(step, sampled, scores)
        if self._verifying and self._rows.state_slots is not None:
            rows, starts = self._verifying
            self.model.absorb(Accepted(self._rows.state_slots[rows], starts, self._rows.accepted[rows] + 1))
        if self.drafter:
            self.drafter.observe(step, self.hidden, sampled)
        return pending

    def drafted_inputs(self) -> list[int]:
        """The last step's tokens, if its drafts `are_masked`. This waits for the drafter, but not for the model."""
        [[tokens]] = self._drafted_inputs.wait()
        return tokens

    def logits(self, places: Sequence[int]) -> torch.Tensor | None:
        """After these tokens of the last step, which are in order. Only rank 0 gets them, but all ranks must ask."""
        hidden = self._hidden_at(places)
        slots = self._batch.adapter_slots
        if self.adapters and slots:
            return self.decoder.logits(hidden, self.adapters.for_head([slots[place] for place in places]))
        return self.decoder.logits(hidden)

    def _hidden_at(self, places: Sequence[int]) -> torch.Tensor:
        hidden = self.hidden.last
        return hidden[upload(self.device, places)[0]] if len(places) < len(hidden) else hidden

    def _runs_with_drafts(self, step: Step) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Their rows and true starts. Sampling overwrites the count that those depend on."""
        if not (step.drafts and step.drafts.counts[0]):
            return None
        runs = slice(sum(map(bool, step.drafts.counts)))
        rows, starts, unsettled = upload(self.device, step.rows[runs], step.starts[runs], step.drafts.unsettled[runs])
        return rows, starts + unsettled * self._rows.accepted[rows]

    def _with_drafts(self, drafted: Drafted | None, are_masked: bool) -> Amend:
        """Gives every rank's step the drafts that rank 0 has made."""

        def amend(tokens: torch.Tensor, positions: torch.Tensor) -> None:
            if drafted:
                tokens[drafted.places] = drafted.tokens
            self.group.broadcast(tokens)
            if are_masked:
                self._drafted_inputs = Download([tokens])

        return amend

    def _draw(self, step: Step, masks: AwaitMasks | None) -> Sampled | None:
        batch = self._batch
        sampled = None
        rows = batch.rows[step.sampled].tolist()
        is_screened = self.decoder.screen and not (masks or batch.adapter_slots) and self._sampler.can_screen(rows)
        logits = (
            partial(self.decoder.contending_logits, self._hidden_at(step.sampled))
            if is_screened
            else self.logits(step.sampled)
        )
        if logits is not None:
            positions = (batch.positions[step.sampled] + 1).tolist()
            shift_rows = None if batch.shift_rows is None else batch.shift_rows[step.sampled]
            verification = Verification(self.model.tokens, shift_rows) if step.drafts else None
            sampled = self._sampler.sample(logits, rows, positions, masks, verification)
        self.group.broadcast(self._sampler.outcomes)
        return sampled

    def _score(self, step: Step) -> Logprobs | None:
        [successors] = upload(self.device, step.successors)
        parts = []
        for first in range(0, len(step.scored), SCORED_AT_ONCE):
            some = slice(first, first + SCORED_AT_ONCE)
            if (logits := self.logits(step.scored[some])) is not None:
                parts.append(Logprobs.of(successors[some], logits.log_softmax(1), step.alternatives))
                del logits  # before the next are computed
        return Logprobs(*map(torch.cat, zip(*parts, strict=True))) if parts else None
