"""The scheduler under random traffic, driving a model of the device that notices any wrong page or token."""

from hypothesis import given, settings
from hypothesis import strategies as st

from smidgen.messages import AdapterUse, Submit
from smidgen.sampling import SamplingParams
from smidgen.scheduler import Scheduler
from smidgen.step import LAST_SAMPLED, NO_ADAPTER, PAGE_SIZE, SCRATCH_PAGE, StepResult

STOP = 0


def next_token(context, setting):
    return hash((setting, *context)) % 29


class Device:
    """A slot holds the whole context that was written to it, as a real key depends on all that came before."""

    def __init__(self):
        self.table, self.slots, self.last, self.is_long = {}, {}, {}, {}
        self.adapter_slots, self.installed = {}, {NO_ADAPTER: -1}

    def slot(self, row, position):
        return self.table[row, position // PAGE_SIZE], position % PAGE_SIZE

    def setting(self, row):
        """All that a row's keys depend on, beside its tokens."""
        return self.is_long[row], self.installed[self.adapter_slots[row]]

    def run(self, step):
        self.is_long |= {admission.row: admission.is_long for admission in step.admitted}
        self.adapter_slots |= {admission.row: admission.adapter_slot for admission in step.admitted}
        self.installed |= step.installed_adapters
        for at in range(0, len(step.new_pages), 3):
            row, index, page = step.new_pages[at : at + 3]
            assert page != SCRATCH_PAGE
            self.table[row, index] = page
        assert step.counts == sorted(step.counts, key=lambda count: count > 1)
        tokens, offsets = {}, [sum(step.counts[:run]) for run in range(len(step.rows))]
        for row, start, count, offset in zip(step.rows, step.starts, step.counts, offsets, strict=True):
            for index, token in enumerate(step.tokens[offset : offset + count]):
                tokens[offset + index] = (start + index, row, self.last[row] if token == LAST_SAMPLED else token)
        contexts = {}
        for place, (position, row, token) in sorted(tokens.items(), key=lambda item: item[1]):
            before = self.slots[self.slot(row, position - 1)] if position else (self.setting(row),)
            contexts[place] = self.slots[self.slot(row, position)] = (*before, token)
        sampled = []
        for run in step.sampled:
            row, context = step.rows[run], contexts[offsets[run] + step.counts[run] - 1]
            assert all(self.slots[self.slot(row, end)] == context[: end + 2] for end in range(len(context) - 1))
            assert context[0] == self.setting(row)
            self.last[row] = next_token(context[1:], context[0])
            sampled.append(self.last[row])
        scores = [hash((*contexts[place], token)) for place, token in zip(step.scored, step.successors, strict=True)]
        return StepResult(sampled, {}, scores)


requests = st.tuples(
    st.tuples(st.integers(0, 50), st.lists(st.integers(1, 3), min_size=1, max_size=6)),  # a shared start, then its own
    st.integers(1, 40),  # max_tokens
    st.booleans(),  # score the prompt
    st.integers(0, 30),  # the turn that it arrives in
    st.none() | st.integers(0, 40),  # turns until it is aborted
)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.lists(requests, max_size=12),
    st.integers(6, 14),
    st.integers(1, 6),
    st.integers(1, 70),
    st.booleans(),
    st.none() | st.integers(2, 60),
    st.booleans(),
)
def test_every_request_gets_its_own_answer(
    traffic, pages, rows, step_tokens, prefix_cache, short_context, has_adapters
):
    def adapter_of(index):
        """Three adapters share two slots. -1 is the base."""
        return index % 4 - 1 if has_adapters else -1

    def setting(index, tokens):
        return short_context is not None and len(tokens) > short_context, adapter_of(index)

    scheduler, device = Scheduler(pages, rows, step_tokens, prefix_cache, short_context, 2), Device()
    prompts = [[7] * shared + own for (shared, own), *_ in traffic]
    answers, scores, finished, in_flight = [[] for _ in traffic], {}, set(), None
    for turn in range(5000):
        for index, (_, max_tokens, scored, arrives, lasts) in enumerate(traffic):
            if turn == arrives:
                sampling = SamplingParams(prompt_logprobs=0 if scored else None)
                adapter = None if adapter_of(index) < 0 else AdapterUse(adapter_of(index), str(adapter_of(index)))
                scheduler.submit(Submit(index, prompts[index], sampling, max_tokens, frozenset([STOP]), adapter))
            if lasts is not None and turn == arrives + lasts:
                scheduler.abort(index)
        step = scheduler.plan()
        assert not step or len(step.tokens) <= step_tokens
        if in_flight:
            outputs = scheduler.commit(in_flight)
            for index, token in zip(outputs.request_ids, outputs.token_ids, strict=True):
                assert index not in finished
                answers[index].append(token)
            finished |= outputs.finished.keys()
            scores |= outputs.prompt_logprobs
        in_flight = step and device.run(step)
        if turn > 30 and scheduler.is_idle:
            break

    assert scheduler.is_idle
    assert scheduler.stats().pages_in_use == scheduler.stats().adapter_slots_in_use == 0
    for index, (prompt, (_, max_tokens, scored, _, lasts)) in enumerate(zip(prompts, traffic, strict=True)):
        expected = []
        while len(expected) < max_tokens and STOP not in expected:
            expected.append(next_token(prompt + expected, setting(index, prompt + expected)))
        assert index in finished or lasts is not None
        assert answers[index] == (expected if index in finished else expected[: len(answers[index])])
        if scored and answers[index]:
            assert scores[index] == [hash((setting(index, prompt), *prompt[:end])) for end in range(2, len(prompt) + 1)]


def test_only_the_bare_model_passes_a_request_that_waits_for_a_slot():
    scheduler = Scheduler(20, 4, 64, True, None, adapter_slots=1)
    for index, key in enumerate(["a", "b", "a", None]):
        scheduler.submit(Submit(index, [index], SamplingParams(), 9, frozenset(), key and AdapterUse(ord(key), key)))
    assert scheduler.plan().tokens == [0, 3]
    scheduler.abort(0)
    assert scheduler.plan().installed_adapters == [(0, ord("b"))]
