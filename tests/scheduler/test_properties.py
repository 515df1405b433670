"""The scheduler under random traffic, driving a model of the device that notices any wrong page or token."""

import itertools
import math
from typing import NamedTuple
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from smidgen.contracts.cache import PAGE_SIZE, SCRATCH_PAGE, CacheGroup, CacheLayout, FullKV, WindowKV
from smidgen.contracts.messages import AdapterUse, Submit
from smidgen.contracts.sampling import SamplingParams
from smidgen.contracts.step import LAST_SAMPLED, NO_ADAPTER, StepResult
from smidgen.scheduler import CacheManager, Scheduler, SpeculationPolicy, calls, sharing
from smidgen.scheduler.cache import state
from support.examples import seeded
from support.speculation import linear_costs

STOP = 0
MOST_TURNS = 20_000


def next_token(context, setting):
    return hash((setting, *context)) % 29


class Device:
    """A slot holds the whole context that was written to it, as a real key depends on all that came before.

    Each cache group's pages lie over the same blocks, as they do in the runner, so a write spoils the block for others.
    """

    def __init__(self, nan_period, layout, blocks, has_state):
        self.has_state, self.state_slots, self.states = has_state, {}, {}
        self.nan_period, self.layout, self.stride = nan_period, layout, blocks + 1
        self.table, self.memory, self.last, self.is_long = {}, {}, {}, {}
        self.adapter_slots, self.installed, self.tenants = {}, {NO_ADAPTER: -1}, {}
        self.admitted_with = {}
        self.accepted, self.previous, self.draft_slots, self.histories = {}, {}, {}, {}

    def slot(self, group, row, position):
        return self.table[group, row, position // PAGE_SIZE], position % PAGE_SIZE

    def write(self, row, position, context):
        for group in range(len(self.layout.groups)):
            slot = self.slot(group, row, position)
            block = slot[0] % self.stride
            if self.memory.get(block, [None])[0] != group:
                self.memory[block] = group, {}
            self.memory[block][1][slot] = context

    def check_attention(self, row, context):
        """Every key that the context's last token reads is there, in every group."""
        length = len(context) - 1
        prefixes = [context[:end] for end in range(2, length + 2)]
        for group, layers in enumerate(self.layout.groups):
            first = max(length - getattr(layers.spec, "window", length), 0)
            for start in range(first - first % PAGE_SIZE, length, PAGE_SIZE):
                page = self.table[group, row, start // PAGE_SIZE]
                owner, slots = self.memory[page % self.stride]
                positions = range(max(start, first), min(start + PAGE_SIZE, length))
                assert owner == group
                assert [slots[page, at - start] for at in positions] == prefixes[positions.start : positions.stop]

    def setting(self, row):
        """All that a row's keys depend on, beside its tokens. Here another tenant's page is a wrong one too."""
        return self.is_long[row], self.installed[self.adapter_slots[row]], self.tenants[row]

    def is_nan(self, context):
        return bool(self.nan_period) and hash(context) % self.nan_period == 0

    def score(self, context):
        return math.nan if self.is_nan((0, *context)) else hash(context)

    def run_draft_model(self, row, position, token):
        before = self.draft_slots[self.slot(0, row, position - 1)] if position else ()
        self.draft_slots[self.slot(0, row, position)] = (*before, token)
        return (*before, token)

    def place_drafts(self, step, firsts):
        """Makes the step's starts and tokens the true ones. The draft model is right three times in four."""
        tokens = iter(step.catch_up.tokens if step.catch_up else ())
        runs = zip(step.catch_up.rows, step.catch_up.starts, step.catch_up.counts, strict=True) if step.catch_up else ()
        lacking = [(start + ahead, row, next(tokens)) for row, start, count in runs for ahead in range(count)]
        for position, row, token in sorted(lacking):
            self.run_draft_model(row, position, token)
        previous = iter(step.drafts.previous if step.drafts else ())
        for run, is_unsettled in enumerate(step.drafts.unsettled if step.drafts else ()):
            row, first = step.rows[run], firsts[run]
            assert step.counts[run] == 1 + step.drafts.counts[run]
            step.starts[run] += self.accepted[row] if is_unsettled else 0
            if step.tokens[first] == LAST_SAMPLED:
                step.tokens[first] = self.last[row]
            if (token := next(previous, None)) is not None:
                self.run_draft_model(row, step.starts[run] - 1, self.previous[row] if is_unsettled else token)
                for ahead in range(step.drafts.counts[run]):
                    context = self.run_draft_model(row, step.starts[run] + ahead, step.tokens[first + ahead])
                    step.tokens[first + ahead + 1] = next_token(context, self.setting(row)) + (hash(context) % 4 == 0)
                    self.drafted_from.append((first + ahead, context))

    def accept(self, step, firsts, drawn):
        accepted = []
        for row, first, count in zip(step.rows, firsts, step.drafts.counts if step.drafts else (), strict=False):
            last = first
            while last < first + count and drawn[last] == step.tokens[last + 1]:
                last += 1
            self.accepted[row], self.previous[row], self.last[row] = last - first, step.tokens[last], drawn[last] or 0
            accepted.append(last - first)
        return accepted

    def run(self, step):
        assert len(set(step.rows)) == len(step.rows)
        assert all(count > 1 for count in step.counts[step.decode_runs :])
        self.is_long |= {admission.row: admission.is_long for admission in step.admitted}
        self.adapter_slots |= {admission.row: admission.adapter_slot for admission in step.admitted}
        self.histories |= {admission.row: admission.tokens[:] for admission in step.admitted}
        self.admitted_with |= {admission.row: len(admission.tokens) for admission in step.admitted}
        self.tenants |= {admission.row: admission.seed for admission in step.admitted}
        self.installed |= step.installed_adapters
        entries = [tuple(step.new_pages[at : at + 3]) for at in range(0, len(step.new_pages), 4)]
        assert len(set(entries)) == len(entries)  # a GPU would keep either
        for at in range(0, len(step.new_pages), 4):
            group, row, index, page = step.new_pages[at : at + 4]
            assert page % self.stride != SCRATCH_PAGE
            assert page < self.stride * self.layout.groups[group].pages_per_block
            self.table[group, row, index] = page
        self.state_slots |= {admission.row: admission.state_slot for admission in step.admitted}
        for source, destination in step.state_copies:
            self.states[destination] = self.states[source]
        self.drafted_from, firsts = [], [0, *itertools.accumulate(step.counts)]
        self.place_drafts(step, firsts)
        rows, contexts = [], []
        for row, start, count, first in zip(step.rows, step.starts, step.counts, firsts, strict=False):
            history = self.histories[row]
            for position, token in enumerate(step.tokens[first : first + count], start):
                history[position : position + 1] = [self.last[row] if token == LAST_SAMPLED else token]
                rows.append(row)
                contexts.append((self.setting(row), *history[: position + 1]))
                self.write(row, position, contexts[-1])
        for first, end in itertools.pairwise(firsts):  # a layer writes all of a step's keys before it reads any
            for place in {first, end - 1, *step.sampled}.intersection(range(first, end)):
                self.check_attention(rows[place], contexts[place])
            self.check_run_is_whole(rows[first], contexts[first:end])
        self.check_shared(step)
        assert all(context == contexts[place][1:] for place, context in self.drafted_from)
        sampled = []
        for place in step.sampled:
            row, context = rows[place], contexts[place]
            self.last[row] = next_token(context[1:], context[0])
            sampled.append(None if self.is_nan(context) else self.last[row])
        scores = [self.score((*contexts[at], token)) for at, token in zip(step.scored, step.successors, strict=True)]
        accepted = self.accept(step, firsts, sampled)
        if self.has_state:
            self.recur(step, firsts, contexts, accepted)
        return StepResult(sampled, scores=scores, accepted=accepted)

    def recur(self, step, firsts, contexts, accepted):
        """A state is the context that it has taken in. It must be just that before its run."""
        slots = [self.state_slots[row] for row in step.rows]
        written = slots + [snapshot.slot for snapshot in step.snapshots.values()]
        assert len(set(written)) == len(written) and 0 not in written
        for run, (row, slot, start, first) in enumerate(zip(step.rows, slots, step.starts, firsts, strict=False)):
            assert start == 0 or self.states[slot] == contexts[first][:-1]
            standing = 1 + accepted[run] if run < len(accepted) else step.counts[run]
            self.states[slot] = contexts[first + standing - 1]
            if snapshot := step.snapshots.get(row):
                assert run >= step.decode_runs and start < snapshot.position <= start + standing
                self.states[snapshot.slot] = contexts[first + snapshot.position - start - 1]

    def check_shared(self, step):
        """Each prefix lies in the same pages for all its rows, before their decodes, in a tree. None is missed."""
        starts = dict(zip(step.rows[: step.decode_runs], step.starts, strict=False))
        around = {}
        for rows, end in step.shared:
            assert self.layout.groups[0].spec == FullKV() and end % PAGE_SIZE == 0 and len(set(rows)) == len(rows) > 1
            assert len({tuple(self.table[0, row, index] for index in range(end // PAGE_SIZE)) for row in rows}) == 1
            assert all(end <= starts.get(row, end) for row in rows)
            [(_, outer_end)] = {around.get(row, (None, 0)) for row in rows}
            assert outer_end < end
            around |= dict.fromkeys(rows, (tuple(rows), end))
        decoding = [row for row, start in starts.items() if start + 1 >= self.admitted_with[row]]
        for pair in itertools.combinations(decoding, 2) if self.layout.groups[0].spec == FullKV() else ():
            pages = (min(map(self.admitted_with.get, pair)) - 1) // PAGE_SIZE
            parting = next((at for at in range(pages) if len({self.table[0, row, at] for row in pair}) > 1), pages)
            found = max((end for rows, end in step.shared if set(pair) <= set(rows)), default=0)
            assert found == (parting * PAGE_SIZE if parting >= sharing.LEAST_PAGES else 0)

    def check_run_is_whole(self, row, contexts):
        """The keys between the windows of a run's first and last tokens."""
        for group, context in itertools.product(range(len(self.layout.groups)), contexts):
            slot = self.slot(group, row, len(context) - 2)
            owner, slots = self.memory[slot[0] % self.stride]
            assert (owner, slots[slot]) == (group, context)


class Caller(NamedTuple):
    prompt: list
    max_tokens: int
    is_scored: bool
    adapter: int  # -1 is the base
    arrives: int  # the turn
    patience: int | None  # turns until it aborts
    tenant: int = 0
    call_id: int | None = None
    priority: int = 0

    def submit(self, request_id):
        sampling = SamplingParams(
            prompt_logprobs=0 if self.is_scored else None, seed=self.tenant, priority=self.priority
        )
        adapter = None if self.adapter < 0 else AdapterUse(self.adapter, str(self.adapter))
        owner = {"tenant": str(self.tenant), "call_id": self.call_id}
        return Submit(request_id, self.prompt, sampling, self.max_tokens, frozenset([STOP]), adapter, **owner)

    def alone(self, device, short_context):
        """Its tokens, its prompt's scores, and how it ends."""

        def setting(tokens):
            return short_context is not None and len(tokens) > short_context, self.adapter, self.tenant

        ends = range(2, len(self.prompt) + 1) if self.is_scored else ()
        scores, answer = [device.score((setting(self.prompt), *self.prompt[:end])) for end in ends], []
        while len(answer) < self.max_tokens and STOP not in answer:
            tokens = self.prompt + answer
            if device.is_nan((setting(tokens), *tokens)) or any(map(math.isnan, scores)):
                return answer, scores, "failed"
            answer.append(next_token(tokens, setting(tokens)))
        return answer, scores, "stop" if STOP in answer else "length"


prompts = st.builds(
    lambda shared, own: [7] * shared + own, st.integers(0, 70), st.lists(st.integers(STOP, 3), min_size=1, max_size=6)
)
adapters = st.just(-1) | st.integers(0, 3)
tenants = st.just(0) | st.integers(0, 2)
callers = st.builds(
    Caller,
    prompts,
    st.integers(1, 40),
    st.booleans(),
    adapters,
    st.integers(0, 30),
    st.none() | st.integers(0, 40),
    tenants,
    st.none() | st.integers(0, 1),
    st.just(0) | st.integers(-1, 1),
)
# Each sends its short and urgent request again as soon as it has ended, for as long as any other is open.
regulars = st.builds(
    Caller,
    st.lists(st.integers(1, 3), min_size=1, max_size=20),
    st.integers(1, 8),
    st.just(False),
    adapters,
    st.just(0),
    st.none(),
    tenants,
    st.none(),
    st.integers(-2, 0),
)
full_groups = st.builds(CacheGroup, st.just(FullKV()), st.integers(1, 3))
window_groups = st.builds(CacheGroup, st.builds(WindowKV, st.integers(1, 50)), st.integers(1, 3))
layouts = st.one_of(
    st.just(CacheLayout()),
    st.builds(CacheLayout, st.tuples(window_groups)),
    st.builds(CacheLayout, st.tuples(full_groups, window_groups)),
    st.builds(CacheLayout, st.tuples(full_groups, window_groups, window_groups)),
)


@mock.patch.multiple(state, _LEAST_GAP=2, _OWN_ENDING=3)  # for these short prompts
@mock.patch.object(sharing, "LEAST_PAGES", 1)
@mock.patch.object(calls, "_PRIORITY_WEIGHT", 2)  # for a short test
@seeded(700)
@given(
    traffic=st.lists(callers, min_size=3, max_size=14),
    steady=st.integers(0, 5).flatmap(lambda one_in_six: st.lists(regulars, max_size=10 * (one_in_six == 5))),
    layout=layouts,
    state_slots=st.just(0) | st.integers(1, 12),
    spare_blocks=st.integers(0, 8),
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
    steady,
    layout,
    state_slots,
    spare_blocks,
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
    longest = max(len(each.prompt) + each.max_tokens for each in traffic + steady)
    blocks = layout.blocks_for_request(longest, step_tokens) + spare_blocks
    costs = linear_costs(0, 0, draft_context if layout.groups[0].spec == FullKV() else 0)
    scheduler = Scheduler(
        CacheManager(layout, blocks, state_slots=state_slots, prefix_cache=prefix_cache),
        max_batch_size=rows,
        max_step_tokens=step_tokens,
        short_context=short_context,
        adapter_slots=slots,
        speculation=SpeculationPolicy(speculate, costs, always=True) if speculate else None,
    )
    device = Device(nan_period, layout, blocks, has_state=state_slots > 0)
    answers, scores, endings, in_flight = [[] for _ in traffic], {}, {}, []
    sent, latest, queued = list(traffic), {}, []

    def all_have_ended():
        return all(index in endings for index in range(len(traffic)))

    def keep_up_the_stream():
        for number, regular in enumerate(steady):
            if number not in latest or latest[number] in endings:
                latest[number] = len(sent)
                scheduler.submit(regular.submit(len(sent)))
                sent.append(regular)
                answers.append([])

    def settle():
        if in_flight:
            outputs = scheduler.commit(in_flight.pop())
            assert endings.keys().isdisjoint([*outputs.request_ids, *outputs.failed])
            for index, token in zip(outputs.request_ids, outputs.token_ids, strict=True):
                answers[index].append(token)
            endings.update(outputs.finished | dict.fromkeys(outputs.failed, "failed"))
            scores.update(outputs.prompt_logprobs)
            queued.extend(outputs.queue_seconds)

    for turn, lag in zip(range(MOST_TURNS), itertools.cycle(lags)):
        for index, caller in enumerate(traffic):
            if turn == caller.arrives:
                scheduler.submit(caller.submit(index))
            if turn - caller.arrives == caller.patience:
                scheduler.abort(index)
                endings.setdefault(index, "aborted")
        if not lag:
            settle()
        if not all_have_ended():
            keep_up_the_stream()
        step = scheduler.plan()
        settle()
        if step:
            assert len(step.tokens) <= step_tokens and max(step.rows) < rows
            in_flight.append(device.run(step))
        if turn > 30 and scheduler.is_idle:
            break

    assert scheduler.is_idle
    assert scheduler.stats().pages_in_use == scheduler.stats().adapter_slots_in_use == 0
    assert sorted(scheduler._free_rows) == list(range(min(rows, step_tokens)))
    assert not (scheduler._policy._tenants or scheduler._policy._owners or scheduler._policy._lines)
    assert sorted(queued) == [index for index, answer in enumerate(answers) if answer]
    for index, caller in enumerate(sent):
        answer, prompt_scores, ending = caller.alone(device, short_context)
        if endings[index] == "aborted":
            assert answers[index] == answer[: len(answers[index])]
        else:
            assert (answers[index], endings[index]) == (answer, ending)
        if caller.is_scored and answers[index]:
            assert scores[index] == prompt_scores
