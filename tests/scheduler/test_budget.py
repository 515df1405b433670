"""Chunks that are sized by their delay, on a device whose costs are made up: about an 8B model's on an H100."""

import itertools

import pytest

from smidgen.contracts.cache import CacheLayout
from smidgen.contracts.messages import Submit
from smidgen.contracts.sampling import SamplingParams
from smidgen.contracts.step import PrefillCosts, StepResult
from smidgen.runner.graphs.piecewise import piecewise_graph_sizes
from smidgen.scheduler import CacheManager, Scheduler
from smidgen.scheduler.budget import DelayLimit

MOST = 8192


class Device:
    def __init__(self, milliseconds=None, fixed=0.002, most=MOST, stair=1):
        """Beyond 256 tokens, a step takes as long as the next multiple of `stair`."""
        sizes = piecewise_graph_sizes(most)
        padded = [size if size <= 256 else -(-size // stair) * stair for size in sizes]
        self.costs = PrefillCosts(sizes, [fixed + 21e-6 * size for size in padded], 1e-9)
        self.scheduler = Scheduler(
            CacheManager(CacheLayout(), 20_000, prefix_cache=False),
            max_batch_size=1024,
            max_step_tokens=most,
            delay_limit=DelayLimit(self.costs, milliseconds),
        )
        self.ids, self.finished = itertools.count(), set()

    def send(self, prompt, answer):
        number = next(self.ids)
        self.scheduler.submit(Submit(number, [1] * prompt, SamplingParams(), answer, frozenset()))
        return number

    def with_streams(self, count):
        for _ in range(count):
            self.send(1, 1000)
        self.step()
        return self

    def step(self):
        step = self.scheduler.plan()
        self.finished.update(self.scheduler.commit(StepResult([1] * len(step.sampled))).finished)
        return step

    def steps_until(self, number):
        steps = []
        while number not in self.finished:
            steps.append(self.step())
        return steps

    def delay(self, step):
        streams = step.decode_runs
        chunks = zip(step.starts[streams:], step.counts[streams:], strict=True)
        pairs = sum(count * (start + count / 2) for start, count in chunks)
        return self.costs.seconds(len(step.tokens)) + pairs * self.costs.per_pair - self.costs.seconds(streams)


def test_with_no_stream_a_step_is_full():
    device = Device()
    for length in (100, 3000, 20_000):
        device.send(length, 10)
    assert len(device.step().tokens) == MOST


@pytest.mark.parametrize(("milliseconds", "limit"), [(None, 0.05), (20, 0.02), (150, 0.15)])
def test_chunks_come_near_the_limit_and_shrink_with_their_context(milliseconds, limit):
    device = Device(milliseconds).with_streams(7)
    steps = device.steps_until(device.send(30_000, 1))
    assert all(device.delay(step) <= limit for step in steps)
    del steps[-2:]  # they share what is left
    assert all(0.75 * limit < device.delay(step) for step in steps)
    sizes = [len(step.tokens) for step in steps]
    assert sizes == sorted(sizes, reverse=True) and sizes[-1] < 0.6 * sizes[0]
    assert all(size % 64 == 0 for size in sizes)


def test_short_prompts_share_the_limit():
    device = Device().with_streams(7)
    for _ in range(40):
        device.send(300, 1)
    step = device.step()
    assert len(step.rows) > 7 + 5 and 0.04 < device.delay(step) <= 0.05


def chunks(device, length):
    return [step.counts[-1] for step in device.steps_until(device.send(length, 1))]


def test_a_prompt_that_just_begins_another_stair_leaves_its_end_to_the_next_step():
    assert chunks(Device(stair=1024).with_streams(32), 1100) == [1024 - 32, 108]
    assert chunks(Device(stair=1024).with_streams(32), 900) == [900]
    assert chunks(Device(stair=1024), 1100) == [1100]


def test_a_prompt_is_not_cut_for_a_gain_that_is_less_than_its_own_loss():
    assert chunks(Device(fixed=0.03, stair=1024).with_streams(1), 1100) == [1100]


def test_a_long_prompt_keeps_to_the_tops_of_the_stairs():
    *whole, _ = chunks(Device(55, stair=1024).with_streams(8), 12_000)
    assert {8 + count for count in whole} == {1024, 2048}


def test_a_prompt_advances_under_any_limit():
    assert chunks(Device(0.001).with_streams(15), 170) == [17] * 10


def test_max_step_tokens_still_holds():
    device = Device(1000, most=100).with_streams(90)
    assert [len(step.tokens) for step in device.steps_until(device.send(30, 1))] == [100] * 3


@pytest.mark.parametrize(("fixed", "streams"), [(0.015, 1), (0.002, 1000)])
def test_the_default_grows_with_the_cost_of_a_step_but_a_setting_does_not(fixed, streams):
    delays = []
    for milliseconds in (None, 50):
        device = Device(milliseconds, fixed).with_streams(streams)
        device.send(20_000, 1)
        delays.append(device.delay(device.step()))
    assert delays[0] > 0.08 and delays[1] <= 0.05


def test_a_short_request_has_short_steps_among_prompts_that_never_stream():
    device = Device()
    for _ in range(8):
        device.send(8000, 1)
    assert len(device.step().tokens) == MOST
    steps = device.steps_until(device.send(20, 4))
    assert len(steps) == 4 and all(device.delay(step) <= 0.05 for step in steps)
    assert len(device.step().tokens) == MOST
