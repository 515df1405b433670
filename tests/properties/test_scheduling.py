"""The scheduler under random traffic, driving a model of the device that notices any wrong page or token."""

import itertools
import math
from typing import NamedTuple

from hypothesis import given
from hypothesis import strategies as st

from properties.examples import seeded
from smidgen.messages import AdapterUse, Submit
from smidgen.sampling import SamplingParams
from smidgen.scheduler import Scheduler, Speculation
from smidgen.step import LAST_SAMPLED, NO_ADAPTER, PAGE_SIZE, SCRATCH_PAGE, StepResult
from support.speculation import linear_costs

STOP = 0


def next_token(context, setting):
    return hash((setting, *context)) % 29


class Device:
    """A slot holds the whole context that was written to it, as a real key depends on all that came before."""

    def __init__(self, nan_period):
        self.nan_period = nan_period
        self.table, self.slots, self.last, self.is_long = {}, {}, {}, {}
        self.adapter_slots, self.installed = {}, {NO_ADAPTER: -1}
        self.accepted, self.previous, self.draft_slots = {}, {}, {}

    def slot(self, row, position):
        return self.table[row, position // PAGE_SIZE], position % PAGE_SIZE

    def setting(self, row):
        """All that a row's keys depend on, beside its tokens."""
        return self.is_long[row], self.installed[self.adapter_slots[row]]

    def is_nan(self, context):
        return bool(self.nan_period) and hash(context) % self.nan_period == 0

    def score(self, context):
        return math.nan if self.is_nan((0, *context)) else hash(context)

    def run_draft_model(self, row, position, token):
        before = self.draft_slots[self.slot(row, position - 1)] if position else ()
        self.draft_slots[self.slot(row, position)] = (*before, token)
        return (*before, token)

    def place_drafts(self, step):
        """Makes the step's starts and tokens the true ones. The draft model is right three times in four."""
        tokens = iter(step.catch_up.tokens if step.catch_up else ())
        runs = zip(step.catch_up.rows, step.catch_up.starts, step.catch_up.counts, strict=True) if step.catch_up else ()
        lacking = [(start + ahead, row, next(tokens)) for row, start, count in runs for ahead in range(count)]
        for position, row, token in sorted(lacking):
            self.run_draft_model(row, position, token)
        first, previous = 0, iter(step.drafts.previous if step.drafts else ())
        for count, is_unsettled in zip(step.drafts.counts, step.drafts.unsettled, strict=True) if step.drafts else ():
            row = step.rows[first]
            for run in range(first, first + 1 + count):
                step.starts[run] += self.accepted[row] if is_unsettled else 0
            if step.tokens[first] == LAST_SAMPLED:
                step.tokens[first] = self.last[row]
            if (token := next(previous, None)) is not None:
                self.run_draft_model(row, step.starts[first] - 1, self.previous[row] if is_unsettled else token)
                for run in range(first, first + count):
                    context = self.run_draft_model(row, step.starts[run], step.tokens[run])
                    step.tokens[run + 1] = next_token(context, self.setting(row)) + (hash(context) % 4 == 0)
                    self.drafted_from.append((run, context))
            first += 1 + count

    def accept(self, step, drawn):
        first, accepted = 0, []
        for count in step.drafts.counts if step.drafts else ():
            row, last = step.rows[first], first
            while last < first + count and drawn[last] == step.tokens[last + 1]:
                last += 1
            self.accepted[row], self.previous[row], self.last[row] = last - first, step.tokens[last], drawn[last] or 0
            accepted.append(last - first)
            first += 1 + count
        return accepted

    def run(self, step):
        assert len(set(step.rows)) == len(step.rows) - sum(step.drafts.counts if step.drafts else ())
        self.is_long |= {admission.row: admission.is_long for admission in step.admitted}
        self.adapter_slots |= {admission.row: admission.adapter_slot for admission in step.admitted}
        self.installed |= step.installed_adapters
        for at in range(0, len(step.new_pages), 3):
            row, index, page = step.new_pages[at : at + 3]
            assert page != SCRATCH_PAGE
            self.table[row, index] = page
        self.drafted_from = []
        self.place_drafts(step)
        assert step.counts == sorted(step.counts, key=lambda count: count > 1)
        tokens, offsets = {}, [sum(step.counts[:run]) for run in range(len(step.rows))]
        for row, start, count, offset in zip(step.rows, step.starts, step.counts, offsets, strict=True):
            for index, token in enumerate(step.tokens[offset : offset + count]):
                tokens[offset + index] = (start + index, row, self.last[row] if token == LAST_SAMPLED else token)
        contexts = {}
        for place, (position, row, token) in sorted(tokens.items(), key=lambda item: item[1]):
            before = self.slots[self.slot(row, position - 1)] if position else (self.setting(row),)
            contexts[place] = self.slots[self.slot(row, position)] = (*before, token)
        assert all(context == contexts[run][1:] for run, context in self.drafted_from)
        sampled = []
        for run in step.sampled:
            row, context = step.rows[run], contexts[offsets[run] + step.counts[run] - 1]
            assert all(self.slots[self.slot(row, end)] == context[: end + 2] for end in range(len(context) - 1))
            assert context[0] == self.setting(row)
            self.last[row] = next_token(context[1:], context[0])
            sampled.append(None if self.is_nan(context) else self.last[row])
        scores = [self.score((*contexts[at], token)) for at, token in zip(step.scored, step.successors, strict=True)]
        return StepResult(sampled, {}, scores, accepted=self.accept(step, sampled))


class Caller(NamedTuple):
    prompt: list
    max_tokens: int
    is_scored: bool
    adapter: int  # -1 is the base
    arrives: int  # the turn
    patience: int | None  # turns until it aborts

    def submit(self, request_id):
        sampling = SamplingParams(prompt_logprobs=0 if self.is_scored else None)
        adapter = None if self.adapter < 0 else AdapterUse(self.adapter, str(self.adapter))
        return Submit(request_id, self.prompt, sampling, self.max_tokens, frozenset([STOP]), adapter)

    def alone(self, device, short_context):
        """Its tokens, its prompt's scores, and how it ends."""

        def setting(tokens):
            return short_context is not None and len(tokens) > short_context, self.adapter

        ends = range(2, len(self.prompt) + 1) if self.is_scored else ()
        scores, answer = [device.score((setting(self.prompt), *self.prompt[:end])) for end in ends], []
        while len(answer) < self.max_tokens and STOP not in answer:
            tokens = self.prompt + answer
            if device.is_nan((setting(tokens), *tokens)) or any(map(math.isnan, scores)):
                return answer, scores, "failed"
            answer.append(next_token(tokens, setting(tokens)))
        return answer, scores, "stop" if STOP in answer else "length"


prompts = st.builds(
    lambda shared, own: [7] * shared + own, st.integers(0, 70), st.lists(st.integers(1, 3), min_size=1, max_size=6)
)
callers = st.builds(
    Caller,
    prompts,
    st.integers(1, 40),
    st.booleans(),
    st.just(-1) | st.integers(0, 3),
    st.integers(0, 30),
    st.none() | st.integers(0, 40),
)


@seeded(450)
@given(
    traffic=st.lists(callers, min_size=3, max_size=14),
    spare_pages=st.integers(0, 8),
    rows=st.integers(1, 8),
    step_tokens=st.integers(1, 70),
    prefix_cache=st.booleans(),
    short_context=st.none() | st.integers(2, 80),
    slots=st.integers(1, 3),
    nan_period=st.sampled_from([None, 30, 200]),
    lags=st.lists(st.booleans(), min_size=1, max_size=4),  # whether a turn plans before it commits, as on a GPU
    speculate=st.just(0) | st.integers(1, 15),
    draft_context=st.sampled_from([0, 50, 1000]),
)
def test_every_request_gets_its_own_answer(
    traffic,
    spare_pages,
    rows,
    step_tokens,
    prefix_cache,
    short_context,
    slots,
    nan_period,
    lags,
    speculate,
    draft_context,
):
    pages = max(math.ceil((len(each.prompt) + each.max_tokens) / PAGE_SIZE) for each in traffic) + spare_pages
    speculation = Speculation(speculate, linear_costs(0, 0, draft_context), always=True) if speculate else None
    scheduler = Scheduler(pages, rows, step_tokens, prefix_cache, short_context, slots, speculation)
    device = Device(nan_period)
    answers, scores, endings, in_flight = [[] for _ in traffic], {}, {}, []

    def settle():
        if in_flight:
            outputs = scheduler.commit(in_flight.pop())
            assert not endings.keys() & {*outputs.request_ids, *outputs.failed}
            for index, token in zip(outputs.request_ids, outputs.token_ids, strict=True):
                answers[index].append(token)
            endings.update(outputs.finished | dict.fromkeys(outputs.failed, "failed"))
            scores.update(outputs.prompt_logprobs)

    for turn, lag in zip(range(10_000), itertools.cycle(lags)):
        for index, caller in enumerate(traffic):
            if turn == caller.arrives:
                scheduler.submit(caller.submit(index))
            if turn - caller.arrives == caller.patience:
                scheduler.abort(index)
                endings.setdefault(index, "aborted")
        if not lag:
            settle()
        step = scheduler.plan()
        settle()
        if step:
            assert len(step.tokens) <= step_tokens and max(step.rows) < rows
            in_flight.append(device.run(step))
        if turn > 30 and scheduler.is_idle:
            break

    assert scheduler.is_idle
    assert scheduler.stats().pages_in_use == scheduler.stats().adapter_slots_in_use == 0
    assert sorted(scheduler._free_rows) == list(range(rows))
    for index, caller in enumerate(traffic):
        answer, prompt_scores, ending = caller.alone(device, short_context)
        if endings[index] == "aborted":
            assert answers[index] == answer[: len(answers[index])]
        else:
            assert (answers[index], endings[index]) == (answer, ending)
        if caller.is_scored and answers[index]:
            assert scores[index] == prompt_scores
