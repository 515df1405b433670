"""First come, first served, with no phases: each request is simply given some of its uncomputed tokens.

A step is planned while the one before it still runs, so `commit` lags `plan` by one. Pages and rows can be handed on
as soon as they are released, because the device runs steps in order. Nor is it known by then how many drafts that step
accepts, so a request's positions are planned as if none were, and its pages as if all were.
"""

import math
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

from smidgen.messages import Outputs, Stats, Submit
from smidgen.scheduler.adapter_slots import SlotPool
from smidgen.scheduler.drafting import Drafting
from smidgen.scheduler.pages import PagePool
from smidgen.scheduler.sequence import Sequence
from smidgen.scheduler.speculation import Speculation
from smidgen.step import LAST_SAMPLED, NO_ADAPTER, PAGE_SIZE, Admission, Step, StepResult

NOT_NUMBERS = (
    "the model's logits were NaN or infinite, or no token was left to choose. "
    "If dtype is float16, activations may have overflowed: try bfloat16"
)


@dataclass
class _Awaited:
    """Whose results a planned step will bring."""

    sampled: list[Sequence] = field(default_factory=list)
    scored: list[Sequence] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)  # how many each of the first in `sampled` has


@dataclass
class _Blocked:
    """The request that was last refused for lack of pages."""

    sequence: Sequence
    hits: int  # its leading pages that were cached
    needed: int  # of the available pages


class Scheduler:
    def __init__(
        self,
        pages: int,
        max_batch_size: int,
        max_step_tokens: int,
        prefix_cache: bool,
        short_context: int | None,
        adapter_slots: int = 0,
        speculation: Speculation | None = None,
    ) -> None:
        """A sequence that outgrows `short_context` is computed again, since the model then rotates it differently."""
        self._short_context, self._speculation = short_context or sys.maxsize, speculation
        self._pool, self._slots = PagePool(pages), SlotPool(adapter_slots)
        self._free_rows = list(reversed(range(max_batch_size)))
        self._max_step_tokens, self._prefix_cache = max_step_tokens, prefix_cache
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._waiting_bare: OrderedDict[int, Sequence] = OrderedDict()  # those of them that have no adapter
        self._blocked: _Blocked | None = None
        self._running: dict[int, Sequence] = {}  # the oldest first
        self._awaited: deque[_Awaited] = deque()
        self._preemptions = self._prefix_hit_tokens = 0
        self._drafting = Drafting(self._pool, max_step_tokens)

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._running or self._awaited)

    def stats(self) -> Stats:
        in_use = self._pool.total - self._pool.available
        return Stats(
            len(self._running),
            len(self._waiting),
            in_use,
            self._pool.total,
            self._preemptions,
            self._prefix_hit_tokens,
            self._slots.in_use,
            self._drafting.verifications,
            self._drafting.drafted,
            self._drafting.accepted,
        )

    def submit(self, request: Submit) -> None:
        guesser = self._speculation.guesser_for(request) if self._speculation else None
        self._enqueue(Sequence(request, self._short_context, guesser), last=True)

    def abort(self, request_id: int) -> None:
        if sequence := self._running.get(request_id) or self._waiting.get(request_id):
            self._finish(sequence)

    def plan(self) -> Step | None:
        step, budget, waiting = Step(), self._max_step_tokens, len(self._waiting)
        runs: list[tuple[Sequence, int]] = []
        for sequence in list(self._running.values()):
            length = len(sequence.tokens) + sequence.unseen
            if not budget or sequence.row < 0 or length == sequence.max_length:
                continue
            if length > self._short_context and not sequence.is_long:
                self._requeue(sequence)
                continue
            reach = length
            if sequence.drafts and (reach := length + sequence.in_doubt) > sequence.horizon():
                continue  # until it is known on which side it stands
            if reach > len(sequence.pages) * PAGE_SIZE and not self._grow(sequence, step):
                continue
            budget -= self._give_tokens(sequence, min(budget, length - sequence.computed), runs)
        # A request that has just lost its row is first in line, and may still have a token on its way.
        may_admit = len(self._waiting) == waiting
        while budget and self._waiting and may_admit:
            if (newcomer := self._next_in_line()) is None or not self._admit(newcomer, step):
                break
            budget -= self._give_tokens(newcomer, min(budget, len(newcomer.tokens) - newcomer.computed), runs)
        if not runs:
            return None
        awaited = _Awaited()
        if self._speculation:
            chosen = self._speculation.choose([sequence for sequence, _ in runs], budget)
            awaited.sampled = self._drafting.begin(step, [sequence for sequence, count in runs if count == 1], chosen)
            if step.drafts:
                awaited.drafts, drafting = step.drafts.counts, set(awaited.sampled)
                runs = [run for run in runs if run[0] not in drafting]
        self._fill(step, sorted(runs, key=lambda run: run[1] > 1), awaited)
        self._awaited.append(awaited)
        return step

    def sampled_requests(self) -> list[int]:
        """Whose each token is that the newest step samples."""
        sampled, drafts = self._awaited[-1].sampled, self._awaited[-1].drafts
        drafting = [each for each, count in zip(sampled, drafts, strict=False) for _ in range(1 + count)]
        return [sequence.request.request_id for sequence in drafting + sampled[len(drafts) :]]

    def commit(self, result: StepResult) -> Outputs:
        """Settle the oldest planned step."""
        awaited, outputs = self._awaited.popleft(), Outputs()
        for sequence, score in zip(awaited.scored, result.scores, strict=True):
            sequence.scores.append(score)
        for sequence, likeliest in zip(awaited.scored, result.top_scores, strict=False):
            if count := sequence.request.sampling.prompt_logprobs:
                sequence.top_scores.append(dict(islice(likeliest.items(), count)))
        for sequence, index in self._standing(awaited, result):
            if sequence.is_over:
                continue
            request, request_id, token = sequence.request, sequence.request.request_id, result.tokens[index]
            if request.sampling.prompt_logprobs is not None and len(sequence.tokens) == len(request.prompt_ids):
                if all(map(math.isfinite, sequence.scores)):
                    outputs.prompt_logprobs[request_id] = sequence.scores
                    outputs.prompt_top_logprobs[request_id] = sequence.top_scores
                else:
                    token = None
            if token is None:
                outputs.prompt_logprobs.pop(request_id, None)
                outputs.prompt_top_logprobs.pop(request_id, None)
                outputs.failed[request_id] = NOT_NUMBERS + (". Or the adapter is at fault" if request.adapter else "")
                self._finish(sequence)
                continue
            sequence.tokens.append(token)
            sequence.unseen -= 1
            if index in result.logprobs:
                place = len(outputs.token_ids)
                outputs.logprobs[place], outputs.top_logprobs[place] = result.logprobs[index]
            outputs.request_ids.append(request_id)
            outputs.token_ids.append(token)
            if token in request.stop_ids or len(sequence.tokens) == sequence.max_length:
                outputs.finished[request_id] = "stop" if token in request.stop_ids else "length"
                self._finish(sequence)
        return outputs

    def _standing(self, awaited: _Awaited, result: StepResult) -> Iterator[tuple[Sequence, int]]:
        """Each token's owner and its place in the result, but for those that follow a wrong draft."""
        first, standing = 0, []
        for sequence, drafted, accepted in zip(awaited.sampled, awaited.drafts, result.accepted, strict=False):
            standing += [(sequence, first + ahead) for ahead in range(1 + accepted)]
            first += 1 + drafted
            self._drafting.settle(sequence, drafted, accepted)
        plain = zip(awaited.sampled[len(awaited.drafts) :], range(first, len(result.tokens)), strict=True)
        return chain(standing, plain)

    def _next_in_line(self) -> Sequence | None:
        """Only the bare model's requests pass one that waits for a slot: others could keep the slots for ever."""
        first = next(iter(self._waiting.values()))
        if not first.request.adapter or self._slots.has_room_for(first.request.adapter):
            return first
        return next(iter(self._waiting_bare.values()), None)

    def _admit(self, sequence: Sequence, step: Step) -> bool:
        if not self._free_rows:
            return False
        if len(sequence.tokens) > self._short_context and not sequence.is_long:
            sequence.become_long()
        # Some room is left for the running requests to grow, or this one would soon be preempted.
        room = self._pool.available - len(self._running) // 4
        if self._is_still_blocked(sequence, room):
            return False
        hits = self._cached_pages(sequence, 0)
        fresh = -(-len(sequence.tokens) // PAGE_SIZE) - len(hits)
        if (needed := fresh + sum(map(self._pool.is_idle, hits))) > room:
            self._blocked = _Blocked(sequence, len(hits), needed)
            return False
        request, self._blocked = sequence.request, None
        self._dequeue(sequence)
        self._running[request.request_id] = sequence
        for page in hits:
            self._pool.share(page)
        sequence.row, sequence.pages = self._free_rows.pop(), hits + [self._pool.take() for _ in range(fresh)]
        sequence.adapter_slot = self._slots.take(request.adapter, step) if request.adapter else NO_ADAPTER
        sequence.published, sequence.computed = len(hits), len(hits) * PAGE_SIZE
        sequence.drafts, sequence.in_draft_cache = [], 0
        self._prefix_hit_tokens += sequence.computed
        for index, page in enumerate(sequence.pages):
            step.new_pages += (sequence.row, index, page)
        step.admitted.append(
            Admission(
                sequence.row,
                request.sampling,
                sequence.seed,
                request.stop_ids,
                sequence.tokens[:],
                len(request.prompt_ids),
                sequence.is_long,
                sequence.adapter_slot,
            )
        )
        return True

    def _is_still_blocked(self, sequence: Sequence, room: int) -> bool:
        """Looks only at what was cached since the last step, or a long prompt would be walked again in each."""
        blocked = self._blocked
        if blocked is None or blocked.sequence is not sequence:
            return False
        gained = len(self._cached_pages(sequence, blocked.hits))
        blocked.hits += gained
        blocked.needed -= gained
        return blocked.needed > room

    def _cached_pages(self, sequence: Sequence, start: int) -> list[int]:
        # The last token must be computed for its logits, and so must each token that is still to be scored.
        reusable = sequence.scored if sequence.scored < sequence.to_score else len(sequence.tokens) - 1
        pages = []
        for index in range(start, reusable // PAGE_SIZE if self._prefix_cache else 0):
            if (page := self._pool.find(sequence.page_key(index))) is None:
                break
            pages.append(page)
        return pages

    def _grow(self, sequence: Sequence, step: Step) -> bool:
        """Add a page, preempting the newest requests for it. False if that came to this one."""
        while not self._pool.available:
            victim = next(reversed(self._running.values()))
            self._requeue(victim)
            self._preemptions += 1
            if victim is sequence:
                return False
        sequence.add_page(self._pool.take(), step)
        return True

    def _give_tokens(self, sequence: Sequence, count: int, runs: list[tuple[Sequence, int]]) -> int:
        runs.append((sequence, count))
        sequence.computed += count
        # This step's requests can share these pages too: `Runner.forward` has their keys written before they are read.
        full_pages = min(sequence.computed, len(sequence.tokens)) // PAGE_SIZE
        while self._prefix_cache and sequence.published < full_pages:
            self._pool.publish(sequence.pages[sequence.published], sequence.page_key(sequence.published))
            sequence.published += 1
        return count

    def _fill(self, step: Step, runs: list[tuple[Sequence, int]], awaited: _Awaited) -> None:
        for index, (sequence, count) in enumerate(runs, len(step.rows)):
            start, end = sequence.computed - count, sequence.computed
            while sequence.scored < min(end, sequence.to_score):
                step.scored.append(len(step.tokens) + sequence.scored - start)
                step.successors.append(sequence.tokens[sequence.scored + 1])
                step.alternatives = max(step.alternatives, sequence.request.sampling.prompt_logprobs or 0)
                awaited.scored.append(sequence)
                sequence.scored += 1
            step.rows.append(sequence.row)
            step.starts.append(start)
            step.counts.append(count)
            step.tokens += sequence.tokens[start:end] or (LAST_SAMPLED,)
            if end == len(sequence.tokens) + sequence.unseen:
                step.sampled.append(index)
                awaited.sampled.append(sequence)
                sequence.unseen += 1

    def _release(self, sequence: Sequence) -> None:
        del self._running[sequence.request.request_id]
        self._pool.release(sequence.pages)
        if sequence.request.adapter:
            self._slots.release(sequence.adapter_slot)
        self._free_rows.append(sequence.row)
        sequence.row, sequence.pages = -1, []

    def _requeue(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._enqueue(sequence, last=False)

    def _enqueue(self, sequence: Sequence, last: bool) -> None:
        for line in (self._waiting,) if sequence.request.adapter else (self._waiting, self._waiting_bare):
            line[sequence.request.request_id] = sequence
            line.move_to_end(sequence.request.request_id, last)

    def _dequeue(self, sequence: Sequence) -> None:
        del self._waiting[sequence.request.request_id]
        self._waiting_bare.pop(sequence.request.request_id, None)

    def _finish(self, sequence: Sequence) -> None:
        sequence.is_over = True
        if sequence.row >= 0:
            self._release(sequence)
        else:
            self._dequeue(sequence)
