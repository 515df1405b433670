"""Continuous batching: each request is given some of its uncomputed tokens, in the order that `policy.py` decides.

Prefill and decode are not phases, so a long prompt is chunked and shares its steps with running streams.

A step is planned while the one before it still runs, so `commit` lags `plan` by one. Pages and rows can be handed on
as soon as they are released, because the device runs steps in order. Nor is it known by then how many drafts that step
accepts, so a request's positions are planned as if none were, and its pages as if all were.

Pages enter the prefix cache as soon as tokens are planned for them. So all preemption comes before a step's first token
is given: whoever the victim is, the steps that fill its pages are then sure to run.
"""

import math
import sys
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import islice

from smidgen.contracts.cache import PAGE_SIZE
from smidgen.contracts.messages import Outputs, Stats, Submit
from smidgen.contracts.step import LAST_SAMPLED, NO_ADAPTER, Admission, Step, StepResult
from smidgen.scheduler.adapter_slots import SlotPool
from smidgen.scheduler.budget import Budget, DelayLimit
from smidgen.scheduler.cache.manager import CacheManager, Hit
from smidgen.scheduler.images import chunk_end
from smidgen.scheduler.policy import FairPolicy, Shortage
from smidgen.scheduler.sequence import NO_ROW, Sequence
from smidgen.scheduler.sharing import Sharing
from smidgen.scheduler.speculation.drafting import Drafting
from smidgen.scheduler.speculation.policy import SpeculationPolicy

NOT_NUMBERS = (
    "the model's logits were NaN or infinite, or no token was left to choose. "
    "If dtype is float16, activations may have overflowed: try bfloat16"
)

Runs = dict[Sequence, int]  # how many tokens each request has in a step


@dataclass
class _Awaited:
    """Whose results a planned step will bring."""

    sampled: list[Sequence] = field(default_factory=list)
    scored: list[Sequence] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)  # how many each of the first in `sampled` has


class Scheduler:
    def __init__(
        self,
        cache: CacheManager,
        *,
        max_batch_size: int,
        max_step_tokens: int,
        short_context: int | None = None,
        adapter_slots: int = 0,
        speculation: SpeculationPolicy | None = None,
        delay_limit: DelayLimit | None = None,
    ) -> None:
        """A sequence that outgrows `short_context` is computed again, since the model then rotates it differently."""
        self._cache = cache
        self._max_step_tokens = max_step_tokens
        self._delay_limit = delay_limit
        self._short_context = short_context or sys.maxsize
        self._speculation = speculation
        self._drafting = Drafting(cache, max_step_tokens, speculation.costs if speculation else None)
        self._sharing = Sharing()
        self._slots = SlotPool(adapter_slots)
        self._policy = FairPolicy(max_step_tokens, self._slots)
        rows = min(max_batch_size, max_step_tokens)  # every stream gets a token in every step
        self._free_rows = list(reversed(range(rows)))
        self._waiting: dict[int, Sequence] = {}
        self._running: dict[int, Sequence] = {}  # the oldest first
        self._awaited: deque[_Awaited] = deque()
        self._preemptions = 0
        self._prefix_hit_tokens = 0

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._running or self._awaited)

    def stats(self) -> Stats:
        return Stats(
            running=len(self._running),
            waiting=len(self._waiting),
            pages_in_use=self._cache.blocks_in_use,
            total_pages=self._cache.blocks,
            preemptions=self._preemptions,
            prefix_hit_tokens=self._prefix_hit_tokens,
            adapter_slots_in_use=self._slots.in_use,
            verifications=self._drafting.verifications,
            drafted_tokens=self._drafting.drafted,
            accepted_tokens=self._drafting.accepted,
            host_hit_tokens=self._cache.host_hit_tokens,
            host_bytes_in_use=self._cache.host_bytes_in_use,
        )

    def submit(self, request: Submit) -> None:
        proposer = self._speculation.proposer_for(request) if self._speculation else None
        sequence = Sequence(request, self._short_context, proposer, self._cache.lookahead)
        self._waiting[request.request_id] = sequence
        self._policy.add(sequence, self._cache.cached_tokens(sequence))

    def abort(self, request_id: int) -> None:
        if sequence := self._running.get(request_id) or self._waiting.get(request_id):
            self._finish(sequence)

    def plan(self) -> Step | None:
        step = Step()
        self._make_way()
        were_waiting = len(self._waiting)
        streams = self._allocate_running(step)
        # A row that was lost just now may have new pages in this step, so it is not handed on yet.
        may_admit = len(self._waiting) == were_waiting
        runs = self._plan_decodes(streams)
        drafts = sum(len(sequence.drafts) for sequence in runs) if self._speculation else 0
        budget = Budget(self._max_step_tokens, self._delay_limit, streams=len(runs), drafts=drafts)
        self._plan_prefills(step, runs, budget, may_admit)
        if self._delay_limit:
            self._delay_limit.note_step(bool(step.admitted))
        if not runs:
            return None
        batch = list(runs)
        awaited = _Awaited()
        if self._speculation:
            chosen = self._speculation.choose(batch, budget.spare_tokens)
            awaited.sampled = self._drafting.begin(step, [each for each in batch if runs[each] == 1], chosen)
            awaited.drafts = step.drafts.counts if step.drafts else []
            for sequence in awaited.sampled:
                del runs[sequence]
        for sequence, count in sorted(runs.items(), key=lambda run: run[1] > 1):
            self._add_run(step, sequence, count, awaited)
        step.shared = self._sharing.prefixes()
        self._cache.plan_copies(batch, step)
        self._cache.advance(batch)
        self._awaited.append(awaited)
        return step

    def sampled_requests(self) -> list[int]:
        """Whose each token is that the newest step samples."""
        newest = self._awaited[-1]
        verifying = zip(newest.sampled, newest.drafts, strict=False)
        owners = [sequence for sequence, drafts in verifying for _ in range(1 + drafts)]
        return [sequence.request.request_id for sequence in owners + newest.sampled[len(newest.drafts) :]]

    def commit(self, result: StepResult) -> Outputs:
        """Settle the oldest planned step."""
        awaited = self._awaited.popleft()
        outputs = Outputs()
        for sequence, score in zip(awaited.scored, result.scores, strict=True):
            sequence.scores.append(score)
        for sequence, likeliest in zip(awaited.scored, result.top_scores, strict=False):
            if count := sequence.request.sampling.prompt_logprobs:
                sequence.top_scores.append(dict(islice(likeliest.items(), count)))
        for sequence, place in self._standing(awaited, result):
            if not sequence.is_over:
                self._append(sequence, place, result, outputs)
        return outputs

    def _make_way(self) -> None:
        """Preempts those who hold more than their share, if the request that is next in line lacks room."""
        turn = self._policy.next_turn(may_admit=True) if self._policy.may_displace() else None
        if turn is None or turn.sequence.row != NO_ROW:
            return
        while (victim := self._policy.displaced_by(turn.sequence)) and self._lacks_room(turn.sequence):
            self._preempt(victim)

    def _allocate_running(self, step: Step) -> list[Sequence]:
        """Gives each running request the pages for the most tokens that it can get. Returns those that decode."""
        streams = []
        for sequence in list(self._running.values()):
            end = sequence.length
            was_preempted = sequence.row == NO_ROW
            if was_preempted or end == sequence.max_length:
                continue
            if end > self._short_context and not sequence.is_long:
                self._requeue(sequence)
                continue
            if sequence.drafts:
                end += sequence.unverified_drafts
                if end > sequence.horizon():
                    continue  # until it is known on which side it stands
            if sequence.is_prefilling:
                end = min(end, sequence.computed + self._max_step_tokens)
            else:
                streams.append(sequence)
            if end > sequence.capacity:
                self._allocate(sequence, end, step)
        return streams

    def _allocate(self, sequence: Sequence, end: int, step: Step) -> None:
        """Preempts until there are pages, or until the request is itself the victim."""
        while not self._cache.can_allocate(sequence, end):
            self._preempt(self._policy.victim())
            if sequence.row == NO_ROW:
                return
        self._cache.allocate(sequence, end, step)

    def _plan_decodes(self, streams: list[Sequence]) -> Runs:
        runs = {sequence: 1 for sequence in streams if sequence.row != NO_ROW}
        for sequence in runs:
            sequence.computed += 1
            if sequence.computed // PAGE_SIZE > sequence.published:  # saves most streams the call
                self._cache.publish(sequence)
        return runs

    def _plan_prefills(self, step: Step, runs: Runs, budget: Budget, may_admit: bool) -> None:
        """Gives the rest of the step to prompts, running or waiting."""
        shortage = None if may_admit else Shortage.PAGES
        if may_admit and self._waiting and not self._free_rows:
            shortage = Shortage.ROWS
            may_admit = False
        served = []
        while budget.has_room and (turn := self._policy.next_turn(may_admit=may_admit)):
            sequence = turn.sequence
            is_admission = sequence.row == NO_ROW
            if is_admission:
                hit = self._find_room(sequence)
                if hit is None:
                    shortage = self._shortage_for(sequence)
                    may_admit = False  # or others would keep taking the room that it waits for
                    continue
                self._admit(sequence, hit, step)
            self._policy.leave_line(sequence)
            served.append(sequence)
            count = self._prefill(sequence, budget, step, runs)
            self._policy.charge(turn, count, is_admission=is_admission)
            if turn.passed and not sequence.is_prefilling and sequence.length + 1 < sequence.max_length:
                budget.is_awaited = True  # or its first token would wait for a whole step of those that it passed
        for sequence in served:
            if sequence.is_prefilling:
                self._policy.line_up(sequence)
        self._policy.end_step(shortage)

    def _prefill(self, sequence: Sequence, budget: Budget, step: Step, runs: Runs) -> int:
        """Returns how many tokens it got: none, if it waits for the host cache, or for room for a whole image."""
        is_last = not (self._policy.has_line and self._free_rows)
        wanted = len(sequence.tokens) - sequence.computed
        end = sequence.computed + budget.chunk(sequence.computed, wanted, is_last=is_last)
        if images := sequence.request.images:
            end = chunk_end(images, sequence.computed, end, sequence.computed + budget.spare_tokens)
            step.images[sequence.row] = images
        if end > sequence.capacity:  # it was admitted just now, with room for this
            self._cache.allocate(sequence, end, step)
        if end == sequence.computed or (runs and self._cache.is_copying(sequence)):
            return 0
        count = runs[sequence] = self._cache.plan_prefill(sequence, end - sequence.computed, step)
        budget.spend(sequence.computed, count)
        sequence.computed += count
        sequence.is_prefilling = sequence.computed < len(sequence.tokens)
        self._cache.publish(sequence)
        if not sequence.is_prefilling:
            self._sharing.add(sequence.row, self._cache.shareable_pages(sequence))
        return count

    def _find_room(self, sequence: Sequence) -> Hit | None:
        """None unless a waiting request can start now. One that has just lost its row may have a token on its way."""
        if sequence.pending or not self._free_rows:
            return None
        if len(sequence.tokens) > self._short_context and not sequence.is_long:
            sequence.become_long()
        # Some room is left for the running requests to grow, or this one would soon be preempted.
        return self._cache.find_room(sequence, step_tokens=self._max_step_tokens, reserve=len(self._running) // 4)

    def _shortage_for(self, refused: Sequence) -> Shortage | None:
        """None if it only waits for a token or a snapshot."""
        if not self._free_rows or self._cache.lacks_slot():
            return Shortage.ROWS
        return Shortage.PAGES if self._cache.lacks_blocks_for(refused) else None

    def _lacks_room(self, sequence: Sequence) -> bool:
        return self._find_room(sequence) is None and self._shortage_for(sequence) is not None

    def _admit(self, sequence: Sequence, hit: Hit, step: Step) -> None:
        request = sequence.request
        self._running[request.request_id] = self._waiting.pop(request.request_id)
        self._policy.admit(sequence)
        sequence.is_prefilling = True
        sequence.row = self._free_rows.pop()
        sequence.adapter_slot = self._slots.take(request.adapter, step) if request.adapter else NO_ADAPTER
        sequence.drafts = []
        sequence.in_draft_cache = 0
        self._cache.admit(sequence, hit, step)
        self._prefix_hit_tokens += sequence.computed
        if sequence.cached_tokens is None:  # after preemption it finds its own pages
            sequence.cached_tokens = sequence.computed
            sequence.queue_seconds = time.monotonic() - sequence.submitted_at
        step.admitted.append(
            Admission(
                row=sequence.row,
                sampling=request.sampling,
                tokens=sequence.tokens[:],
                prompt_length=len(request.prompt_ids),
                seed=sequence.seed,
                stop_ids=request.stop_ids,
                is_long=sequence.is_long,
                adapter_slot=sequence.adapter_slot,
                state_slot=sequence.state_slot,
                pooled_from=request.pooled_from,
            )
        )

    def _add_run(self, step: Step, sequence: Sequence, count: int, awaited: _Awaited) -> None:
        end = sequence.computed
        start = end - count
        while sequence.scored < sequence.to_score and sequence.scored < end:
            step.scored.append(len(step.tokens) + sequence.scored - start)
            step.successors.append(sequence.tokens[sequence.scored + 1])
            step.alternatives = max(step.alternatives, sequence.request.sampling.prompt_logprobs or 0)
            awaited.scored.append(sequence)
            sequence.scored += 1
        step.rows.append(sequence.row)
        step.starts.append(start)
        step.counts.append(count)
        step.tokens += sequence.tokens[start:end] or (LAST_SAMPLED,)
        if end == sequence.length:
            step.sampled.append(len(step.tokens) - 1)
            awaited.sampled.append(sequence)
            sequence.pending += 1
        elif end < len(sequence.tokens):
            step.next_tokens[len(step.tokens) - 1] = sequence.tokens[end]

    def _standing(self, awaited: _Awaited, result: StepResult) -> list[tuple[Sequence, int]]:
        """Each token's owner and its place in the result, but for those that follow a wrong draft."""
        first = 0
        standing = []
        for sequence, drafted, accepted in zip(awaited.sampled, awaited.drafts, result.accepted, strict=False):
            standing += [(sequence, first + ahead) for ahead in range(1 + accepted)]
            first += 1 + drafted
            self._drafting.settle(sequence, drafted, accepted)
        standing += zip(awaited.sampled[len(awaited.drafts) :], range(first, len(result.tokens)), strict=True)
        return standing

    def _append(self, sequence: Sequence, place: int, result: StepResult, outputs: Outputs) -> None:
        request = sequence.request
        token = result.tokens[place]
        is_first = len(sequence.tokens) == len(request.prompt_ids)
        is_scored = is_first and request.sampling.prompt_logprobs is not None
        if token is None or (is_scored and not all(map(math.isfinite, sequence.scores))):
            outputs.failed[request.request_id] = NOT_NUMBERS + (". Or the adapter is at fault" * bool(request.adapter))
            self._finish(sequence)
            return
        if is_scored:
            outputs.prompt_logprobs[request.request_id] = sequence.scores
            outputs.prompt_top_logprobs[request.request_id] = sequence.top_scores
        if is_first:
            outputs.queue_seconds[request.request_id] = sequence.queue_seconds
            if sequence.cached_tokens:
                outputs.cached_tokens[request.request_id] = sequence.cached_tokens
            if result.pooled:
                outputs.pooled[request.request_id] = result.pooled[place]
                self._finish(sequence)
                return
        sequence.tokens.append(token)
        sequence.pending -= 1
        if place in result.logprobs:
            index = len(outputs.token_ids)
            outputs.logprobs[index], outputs.top_logprobs[index] = result.logprobs[place]
        outputs.request_ids.append(request.request_id)
        outputs.token_ids.append(token)
        if token in request.stop_ids or len(sequence.tokens) == sequence.max_length:
            outputs.finished[request.request_id] = "stop" if token in request.stop_ids else "length"
            self._finish(sequence)

    def _release(self, sequence: Sequence) -> None:
        del self._running[sequence.request.request_id]
        self._policy.release(sequence)
        self._cache.release(sequence)
        self._sharing.remove(sequence.row)
        if sequence.request.adapter:
            self._slots.release(sequence.adapter_slot)
        self._free_rows.append(sequence.row)
        sequence.row = NO_ROW

    def _requeue(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._waiting[sequence.request.request_id] = sequence
        self._policy.line_up(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self._requeue(sequence)
        sequence.preempted_at = sequence.length
        self._preemptions += 1

    def _finish(self, sequence: Sequence) -> None:
        sequence.is_over = True
        if sequence.row == NO_ROW:
            del self._waiting[sequence.request.request_id]
        else:
            self._release(sequence)
        self._policy.remove(sequence)
