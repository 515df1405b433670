"""`forward` and `sample` queue a step's work on the device and return at once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch

from smidgen.model.decoder import Decoder
from smidgen.ops import INVALID_TOKEN
from smidgen.ops.acceptance import REJECTED
from smidgen.runner.adapters import Adapters
from smidgen.runner.decode_graphs import Amend, shift_rows_of
from smidgen.runner.drafter import Drafter
from smidgen.runner.paged_model import PagedModel, Rows
from smidgen.runner.sampler import Sampler, Verification
from smidgen.runner.token_filters import AwaitMasks
from smidgen.runner.transfer import Download, upload
from smidgen.step import PAGE_SIZE, Step, StepCosts, StepResult

SCORED_AT_ONCE = 128  # bounds the logits that prompt log-probabilities need


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        max_batch_size: int,
        max_context: int,
        adapters: Adapters | None,
        most_verified: int = 0,
        draft: Decoder | None = None,
    ) -> None:
        """`most_verified` bounds the single tokens of a step with drafts."""
        self.decoder, self.max_batch_size, self.adapters = decoder, max_batch_size, adapters
        self.device, self.group, self.most_verified = decoder.ops.target.device, decoder.group, most_verified
        self._sampler = Sampler(decoder.ops, max_batch_size, decoder.spec.vocab_size)
        self._rows = Rows(self._sampler.outcomes, max_context, decoder.spec.short_context)
        self.draft_spec = draft.spec if draft else None
        self.model = PagedModel(decoder, self._rows, adapters)
        self._drafter = Drafter(draft, decoder.spec, max_context, self._rows, self._sampler) if draft else None
        if most_verified and self.group.rank == 0:
            _ = decoder.ops.accept  # its self-test must not wait for the first draft
        self.costs: StepCosts | None = None  # for speculation, once they have been measured
        self.hidden = torch.empty(0)  # of the last step's tokens
        self._slots: list[int] | None = None  # likewise, if any has an adapter

    @property
    def draft_context(self) -> int:
        return self._drafter.context if self._drafter else 0

    @property
    def most_sampled(self) -> int:
        return max(self.max_batch_size, self.most_verified)

    @property
    def kv_bytes_per_token(self) -> int:
        return self.model.kv_bytes_per_token + (self._drafter.model.kv_bytes_per_token if self._drafter else 0)

    def allocate_cache(self, pages: int, decode_sizes: list[int], prompt_sizes: list[int]) -> None:
        """Replace the KV caches, and the graphs, which hold their addresses."""
        self.hidden = torch.empty(0)

        def up_to(most: int) -> list[int]:
            return sorted({min(size, most) for size in decode_sizes} - {0})

        verifying = up_to(self.most_verified)
        self.model.allocate_cache(pages, {True: up_to(self.max_batch_size), False: verifying}, prompt_sizes)
        if self._drafter:
            drafting = up_to(min(self.max_batch_size, self.most_verified // 2))
            self._drafter.model.allocate_cache(pages, {True: drafting, False: verifying}, prompt_sizes)

    def forward(self, step: Step) -> None:
        for admission in step.admitted if self.group.rank == 0 else ():
            self._sampler.admit(admission)
        self._rows.begin(step)
        if self.adapters:
            self.adapters.begin(step)
            self._slots = self.adapters.slots_of(step)
        if self._drafter and step.catch_up:
            self._drafter.catch_up(step.catch_up)
        # A new request may share a page whose last key this very step writes.
        may_share = step.admitted and any(start % PAGE_SIZE == PAGE_SIZE - 1 for start in step.starts)
        amend = self._draft(step) if step.drafts and step.drafts.previous else None
        self.hidden = self.model.forward(step, not (step.drafts or may_share), self._slots, amend)

    def sample(self, step: Step, masks: AwaitMasks | None = None) -> Callable[[], StepResult]:
        """Follows `forward` of the same step. The function returned waits for the device.

        Only rank 0 samples, and its result alone has anything in it.
        """
        results = self._score(step) if step.scored else {}
        rows = [step.rows[run] for run in step.sampled]
        if rows:
            ends = list(accumulate(step.counts))
            positions = [step.starts[run] + step.counts[run] for run in step.sampled]
            if (logits := self.logits([ends[run] - 1 for run in step.sampled])) is not None:
                results |= self._sampler.sample(logits, rows, positions, masks, self._verification(step))
            self.group.broadcast(self._sampler.outcomes)
        download = Download(results)

        def wait() -> StepResult:
            host, logprobs = download.wait(), {}
            for place, (index, count) in enumerate(host.get("wanted", [])):
                likeliest = zip(host["top_tokens"][place][:count], host["top_logprobs"][place], strict=False)
                logprobs[index] = host["logprobs"][place], dict(likeliest)
            tokens = [None if token == INVALID_TOKEN else token for token in host.get("tokens", [])]
            top_scores = map(dict, map(zip, host.get("top_successors", []), host.get("top_scores", [])))
            accepted, first = [], 0
            for count in step.drafts.counts if step.drafts and tokens else ():
                accepted.append(count - tokens[first : first + 1 + count].count(REJECTED))
                first += 1 + count
            return StepResult(tokens, logprobs, host.get("scores", []), list(top_scores), accepted)

        return wait

    def logits(self, places: Sequence[int]) -> torch.Tensor | None:
        """After these tokens of the last step, which are in order. Only rank 0 gets them, but all ranks must ask."""
        hidden = self.hidden if len(places) == len(self.hidden) else self.hidden[upload(self.device, places)[0]]
        if self.adapters and (slots := self._slots):
            return self.decoder.logits(hidden, self.adapters.for_head([slots[place] for place in places]))
        return self.decoder.logits(hidden)

    def _draft(self, step: Step) -> Amend:
        """Run the draft model, if this rank has it. The function returned gives every rank's step those drafts."""
        drafted = self._drafter.draft(step) if self._drafter else None

        def amend(tokens: torch.Tensor, positions: torch.Tensor) -> None:
            if drafted:
                tokens[drafted.places] = drafted.tokens
            self.group.broadcast(tokens)

        return amend

    def _verification(self, step: Step) -> Verification | None:
        if not step.drafts:
            return None
        is_shifted = any(step.drafts.unsettled)
        shift_rows = shift_rows_of(step, len(step.sampled), self._rows.padding_row) if is_shifted else None
        return Verification(self.model.tokens, shift_rows)

    def _score(self, step: Step) -> dict[str, torch.Tensor]:
        successors, firsts = upload(self.device, step.successors)[0], range(0, len(step.scored), SCORED_AT_ONCE)
        parts = defaultdict[str, list[torch.Tensor]](list)
        for first in firsts:
            if (logits := self.logits(step.scored[first : first + SCORED_AT_ONCE])) is not None:
                logits = logits.log_softmax(1)
                parts["scores"].append(logits.gather(1, successors[first : first + SCORED_AT_ONCE, None].long())[:, 0])
                if step.alternatives:
                    likeliest = logits.topk(min(step.alternatives, logits.shape[1]))
                    parts["top_scores"].append(likeliest.values)
                    parts["top_successors"].append(likeliest.indices)
                del logits  # before the next are computed
        return {name: torch.cat(each) for name, each in parts.items()}
