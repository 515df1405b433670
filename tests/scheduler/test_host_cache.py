"""The scheduler over a host cache, on a model of the device that copies as early or as late as it may."""

import itertools
from collections import deque
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduler.test_properties import Caller, Device, layouts
from smidgen.contracts.cache import PAGE_SIZE, CacheGroup, CacheLayout, FullKV, HostSize, WindowKV
from smidgen.scheduler import CacheManager, Scheduler, SpeculationPolicy
from smidgen.scheduler.cache import manager, state, window
from support.examples import seeded
from support.speculation import linear_costs

NEVER = 10**9


class DeviceWithHost(Device):
    """Copies are made `delay` steps after their own begins, or when a step waits for them."""

    def __init__(self, layout, blocks, has_state, host, delay):
        super().__init__(None, layout, blocks, has_state)
        self.host, self.delay = host, delay
        self.host_blocks, self.host_states, self.under_way, self.steps = {}, {}, deque(), []

    def run(self, step):
        if step.host_copies:
            self.under_way.append((len(self.steps) + self.delay, step.host_copies))
        while self.under_way:
            due, copies = self.under_way[0]
            if due > len(self.steps) and copies.number > step.awaited_copies:
                break
            self.copy(self.under_way.popleft()[1])
        self.steps.append(step)
        assert step.awaited_copies <= self.queued(ago=0)
        return super().run(step)

    def queued(self, ago):
        """The last copies of all but that many steps."""
        earlier = itertools.islice(reversed(self.steps), ago, None)
        return next((step.host_copies.number for step in earlier if step.host_copies), 0)

    def slots_of(self, block):
        places = range(max(group.pages_per_block for group in self.layout.groups))
        return [(block + place * self.stride, position) for place in places for position in range(PAGE_SIZE)]

    def copy(self, copies):
        for destination, block in copies.pages.stores.items():
            assert 1 <= destination <= self.host.blocks
            group, keys = self.memory[block]
            self.host_blocks[destination] = (
                group,
                [(keys.get(at), self.draft_slots.get(at)) for at in self.slots_of(block)],
            )
        for block, source in copies.pages.loads.items():
            group, contents = self.host_blocks[source]
            self.memory[block] = group, {}
            for at, (key, draft_key) in zip(self.slots_of(block), contents, strict=True):
                self.memory[block][1][at], self.draft_slots[at] = key, draft_key
        for destination, slot in copies.states.stores.items():
            assert 1 <= destination <= self.host.snapshots
            self.host_states[destination] = self.states[slot]
        for slot, source in copies.states.loads.items():
            self.states[slot] = self.host_states[source]


class Served:
    """Rank 0 has made a step's copies `pace` steps later. The device stands for any rank, so it has its own delay."""

    def __init__(self, layout, blocks, host, *, state_slots=0, delay=NEVER, pace=1, **limits):
        self.cache = CacheManager(layout, blocks, state_slots=state_slots, host=host)
        self.scheduler = Scheduler(self.cache, **{"max_batch_size": 4, "max_step_tokens": 256} | limits)
        self.device, self.pace = DeviceWithHost(layout, blocks, state_slots > 0, host, delay), pace
        self.answers, self.cached, self.endings, self._in_flight = [], {}, {}, []

    def submit(self, caller, **changes):
        self.scheduler.submit(replace(caller.submit(len(self.answers)), **changes))
        self.answers.append([])
        return len(self.answers) - 1

    def turn(self, lags=True):
        if not lags:
            self._settle()
        self.cache.note_copied(self.device.queued(ago=self.pace))
        step = self.scheduler.plan()
        self._settle()
        if step:
            self._in_flight.append(self.device.run(step))
        return step

    def ask(self, prompt, max_tokens=1):
        """How many tokens it did not compute."""
        request_id = self.submit(asking(prompt, max_tokens))
        while request_id not in self.endings:
            self.turn()
        return self.cached.get(request_id, 0)

    def _settle(self):
        if self._in_flight:
            outputs = self.scheduler.commit(self._in_flight.pop())
            for request_id, token in zip(outputs.request_ids, outputs.token_ids, strict=True):
                self.answers[request_id].append(token)
            self.cached |= outputs.cached_tokens
            self.endings |= outputs.finished


def asking(prompt, max_tokens):
    return Caller(prompt, max_tokens, is_scored=False, adapter=-1, arrives=0, patience=None)


def host_of(blocks, snapshots=0):
    return HostSize(blocks, snapshots, block_bytes=10, snapshot_bytes=1000)


# A few chats, each of which comes back with more or less of its past.
prompts = st.builds(
    lambda chat, past, own: [chat] * past + own,
    st.integers(7, 9),
    st.sampled_from([20, 35, 36, 50, 52, 68, 70]),
    st.lists(st.integers(0, 3), min_size=1, max_size=4),
)
callers = st.builds(
    Caller,
    prompts,
    st.integers(1, 20),
    st.just(False),
    st.sampled_from([-1, -1, -1, 0]),
    st.integers(0, 30),
    st.none() | st.none() | st.integers(0, 30),
    tenant=st.sampled_from([0, 0, 0, 1]),
    call_id=st.none() | st.integers(0, 1),
    priority=st.just(0) | st.integers(-1, 1),
)


@mock.patch.multiple(state, _LEAST_GAP=1, _OWN_ENDING=3)  # for these short prompts
@mock.patch.object(window, "_LIKELY_ENDING", 20)
def test_every_request_gets_its_own_answer():
    seen = set()

    @mock.patch("smidgen.scheduler.sharing.LEAST_PAGES", 1)
    @seeded(100)
    @given(
        traffic=st.lists(callers, min_size=8, max_size=16),
        layout=layouts,
        host=st.builds(host_of, st.sampled_from([60, 20, 9, 4, 1]), st.sampled_from([12, 4, 1])),
        state_slots=st.just(0) | st.integers(1, 6),
        spare_blocks=st.integers(0, 8),
        rows=st.integers(1, 6),
        step_tokens=st.integers(8, 70),
        short_context=st.none() | st.integers(30, 80),
        lags=st.lists(st.booleans(), min_size=1, max_size=3),
        speculate=st.just(0) | st.integers(1, 6),
        draft_context=st.sampled_from([1000, 0]),
        delay=st.sampled_from([NEVER, 0, 2]),
        pace=st.sampled_from([1, 0, 4]),
        brief_tokens=st.sampled_from([0, 1024]),
    )
    def check(
        traffic, layout, host, spare_blocks, rows, step_tokens, lags, speculate, draft_context, brief_tokens, **others
    ):
        longest = max(len(each.prompt) + each.max_tokens for each in traffic)
        blocks = layout.blocks_for_request(longest, step_tokens) + spare_blocks
        costs = linear_costs(0, 0, draft_context if layout.groups[0].spec == FullKV() else 0)
        speculation = SpeculationPolicy(speculate, costs, always=True) if speculate else None
        limits = {"max_batch_size": rows, "max_step_tokens": step_tokens, "adapter_slots": 1}
        with mock.patch.object(manager, "_BRIEF_TOKENS", brief_tokens):
            served = Served(layout, blocks, host, speculation=speculation, **limits, **others)
            traffic = sorted(traffic, key=lambda caller: caller.arrives)
            run_traffic(served, traffic, lags)

        stats, tier = served.scheduler.stats(), served.cache._host
        assert stats.pages_in_use == 0 and not tier._needs
        assert all(pool.available == pool.total for pool in (tier.states, tier.pages.host, tier.states.host))
        assert stats.host_hit_tokens <= stats.prefix_hit_tokens
        for request_id, caller in enumerate(traffic):
            answer, _, ending = caller.alone(served.device, others["short_context"])
            if served.endings[request_id] == "aborted":
                assert served.answers[request_id] == answer[: len(served.answers[request_id])]
            else:
                assert (served.answers[request_id], served.endings[request_id]) == (answer, ending)
        for step in served.device.steps:
            if (copies := step.host_copies) and (copies.pages.loads or copies.states.loads):
                facts = {"a snapshot": copies.states.loads, "beside": step.awaited_copies < copies.number}
                facts |= {"drafts": speculate, "preemption": stats.preemptions, "windows": len(layout.groups) > 1}
                seen.update(name for name, holds in facts.items() if holds)

    check()
    assert seen == {"a snapshot", "beside", "drafts", "preemption", "windows"}


def run_traffic(served, traffic, lags):
    for turn, lag in zip(range(10_000), itertools.cycle(lags)):
        for request_id, caller in enumerate(traffic):
            if turn == caller.arrives:
                served.submit(caller)
            if turn - caller.arrives == caller.patience:
                served.scheduler.abort(request_id)
                served.endings.setdefault(request_id, "aborted")
        served.turn(lag)
        if turn > 30 and served.scheduler.is_idle:
            return
    raise AssertionError("a request never ended")


def pages_of(token, pages):
    return [token] * (pages * PAGE_SIZE + 1)


def test_the_tiers_add_up_and_the_host_gives_up_the_end_of_the_oldest_prompt_first():
    served = Served(CacheLayout(), 12, host_of(12))
    for token in (1, 2, 3, 4):
        assert served.ask(pages_of(token, 6)) == 0
    assert served.scheduler.stats().host_bytes_in_use == 12 * 10
    cached = served.ask(pages_of(1, 6))
    assert 0 < cached < 6 * PAGE_SIZE and served.scheduler.stats().host_hit_tokens == cached


def test_nothing_is_copied_while_the_device_has_room_nor_twice():
    served = Served(CacheLayout(), 16, host_of(100))
    served.ask(pages_of(1, 8))
    assert served.device.queued(ago=0) == 0
    for token in (2, 3, 1, 2, 3, 1, 2, 3):
        served.ask(pages_of(token, 8))
    assert sum(len(step.host_copies.pages.stores) for step in served.device.steps if step.host_copies) == 3 * 8


def test_a_steady_stream_of_prompts_never_waits_for_its_own_steps_copies():
    served = Served(CacheLayout(), 40, host_of(100))
    for token in range(1, 30):
        served.ask(pages_of(token, 4))
    copying = [step for step in served.device.steps if step.host_copies]
    assert len(copying) > 15 and all(step.awaited_copies < step.host_copies.number for step in copying)


@mock.patch.object(window, "_LIKELY_ENDING", 2 * PAGE_SIZE)
def test_of_a_window_the_host_keeps_the_prompts_end_and_where_another_has_parted():
    layout = CacheLayout((CacheGroup(FullKV()), CacheGroup(WindowKV(2 * PAGE_SIZE))))
    served = Served(layout, 30, host_of(200), max_step_tokens=64)

    def ask_after_others(prompt):
        for _ in range(2):
            served.ask(pages_of(100 + len(served.answers), 20))
        return served.ask(prompt) // PAGE_SIZE

    served.ask(pages_of(1, 20))
    assert ask_after_others(pages_of(1, 18) + [2] * 30) == 18
    assert served.scheduler.stats().host_bytes_in_use <= 3 * (20 + 4) * 10
    assert [ask_after_others(pages_of(1, 8) + [other] * 150) for other in (2, 3)] == [0, 8]


@mock.patch.object(manager, "_BRIEF_TOKENS", 2 * PAGE_SIZE)
def test_a_stream_goes_on_while_a_long_prompt_comes_back():
    served = Served(CacheLayout(), 16, host_of(100), pace=4)
    for token in (1, 2, 3):
        served.ask(pages_of(token, 10))
    stream = served.submit(asking([5], 14), stop_ids=frozenset())
    served.turn()
    returning = served.submit(asking(pages_of(1, 10), 1))
    steps = [served.turn() for _ in range(6)]
    loads = steps[0].host_copies
    assert len(loads.pages.loads) == 10
    assert [len(step.rows) for step in steps] == [1, 1, 1, 1, 1, 2]
    assert [step.awaited_copies >= loads.number for step in steps] == [False] * 5 + [True]
    served.turn()
    assert served.cached[returning] == 10 * PAGE_SIZE and len(served.answers[stream]) == 7


@mock.patch.object(manager, "_BRIEF_TOKENS", 4 * PAGE_SIZE)
def test_a_request_waits_for_pages_that_are_under_way_for_another():
    served = Served(CacheLayout(), 48, host_of(100), pace=4)
    for token in range(1, 11):
        served.ask(pages_of(token, 6))
    served.submit(asking([50], 14), stop_ids=frozenset())
    served.turn()
    served.submit(asking(pages_of(1, 6), 1))
    loading = served.turn()
    served.submit(asking(pages_of(1, 2), 1))
    sharing = served.turn()
    assert loading.awaited_copies < loading.host_copies.number == sharing.awaited_copies
    assert sharing.starts[-1] == 2 * PAGE_SIZE


@pytest.mark.parametrize("delay", [0, NEVER])
@mock.patch.object(manager, "_BRIEF_TOKENS", 0)
def test_a_state_is_copied_after_its_slot_was_stored_and_before_its_source_is_loaded(delay):
    """The first request takes the slot of the second's snapshot, and the only one left then has the first's."""
    served = Served(CacheLayout(), 60, host_of(100, snapshots=4), state_slots=3, delay=delay, pace=4)
    for token in (1, 2):
        served.ask(pages_of(token, 14))
    served.submit(asking([5], 14), stop_ids=frozenset())
    served.turn()
    first = served.submit(asking(pages_of(2, 14), 1))
    assert served.ask(pages_of(1, 14)) == served.cached[first] == 8 * PAGE_SIZE
    assert served.scheduler.stats().host_hit_tokens == 8 * PAGE_SIZE
