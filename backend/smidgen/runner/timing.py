"""Times steps at start-up, so that the scheduler knows what a draft and a chunk of a prompt cost on this device."""

import sys
import time
from collections.abc import Callable

import numpy as np

from smidgen.contracts.messages import Progress
from smidgen.contracts.sampling import SamplingParams
from smidgen.contracts.step import Admission, Drafts, PrefillCosts, Step, StepCosts
from smidgen.runner.graphs.piecewise import piecewise_graph_sizes
from smidgen.runner.runner import Runner
from smidgen.runner.sampling.results import PendingResult

_ROUNDS = {"cuda": 2, "cpu": 3}  # the fastest counts, since other work can only slow a step
_LONG_TOKENS = 16
_LONG_CONTEXT = 1024
_LONG_PREFILL_SECONDS = 0.08
_DEEP_CONTEXT = {"cuda": 8192, "cpu": 1024}  # enough for attention to stand out from the noise


def dummy_step(runner: Runner, tokens: int, width: int, *, start: int = 0, by_drafter: bool = False) -> Step:
    """Requests of `width` tokens each, drafts included. All of it writes to the scratch page."""
    counts = [min(width, tokens - first) for first in range(0, tokens, width)]
    step = Step(
        rows=[run % runner.max_batch_size for run in range(len(counts))],
        starts=[start] * len(counts),
        counts=counts,
        tokens=_varied_tokens(runner, tokens),
        sampled=list(range(tokens)),
    )
    if counts[0] > 1:
        step.drafts = Drafts(
            counts=[count - 1 for count in counts],
            unsettled=[False] * len(counts),
            previous=[0 for count in counts if count > 1 and by_drafter],
        )
    return step


def time_steps(runner: Runner, most_drafts: int, max_context: int, report: Callable[[Progress], None]) -> StepCosts:
    """Every rank runs the same steps, and rank 0's times count."""
    draft_context = runner.group.largest(runner.draft_context)  # only rank 0 has a drafter
    most = runner.most_verified
    width = min(1 + most_drafts, max_context)
    sizes = sorted({most, min(width, most), *(2**power for power in range(most.bit_length()))})
    steps = [dummy_step(runner, size, width) for size in sizes]
    long_size = min(_LONG_TOKENS, most)
    long_start = min(_LONG_CONTEXT, max_context - width)
    steps.append(dummy_step(runner, long_size, width, start=long_start))
    # A draft model's first pass begins a token earlier.
    drafts = min(width - 1, most - 1, draft_context - 1, max_context - 2)
    drafting = [1, most // (drafts + 1)] if drafts > 0 else []
    steps += [dummy_step(runner, rows * (drafts + 1), drafts + 1, start=1, by_drafter=True) for rows in drafting]

    seconds = _fastest(runner, steps, report)
    by_tokens = np.interp(range(most + 1), sizes, _rising(seconds[: len(sizes)]))
    per_key = max(seconds[len(sizes)] - by_tokens[long_size], 0) / max(long_size * long_start, 1)
    by_rows = np.zeros(most + 1)
    block = runner.draft_head.block if runner.draft_head else 0
    if drafting:
        passes = 1 if block else drafts
        extra = seconds[-2:] - by_tokens[[rows * (drafts + 1) for rows in drafting]]
        by_rows = np.interp(range(most + 1), drafting, extra.clip(0) / passes)
    return StepCosts(
        by_tokens.tolist(),
        float(per_key),
        by_rows.tolist(),
        draft_context,
        has_head=bool(runner.draft_head),
        draft_block=block,
        most_keys_for_drafts=planner.least_saved if (planner := runner.model.planner) else sys.maxsize,
    )


def time_prefills(runner: Runner, max_context: int, report: Callable[[Progress], None]) -> PrefillCosts:
    """Every rank runs the same steps, and rank 0's times count."""
    report(Progress("timing prefills", 0, 1))
    width = max(max_context // 2, 1)
    sizes = piecewise_graph_sizes(runner.decoder.ops.target.max_tokens)  # they fill the matmuls' tiles
    _admit_all(runner)

    def fastest(step: Step) -> float:
        return min(_seconds(runner, step) for _ in range(2))  # the first may load a kernel

    steps = []
    timed = []
    seconds = []
    for size in piecewise_graph_sizes(min(sizes[-1], width * runner.max_batch_size)):
        steps.append(_dummy_prefills(runner, size, width, start=0))
        timed.append(size)
        seconds.append(fastest(steps[-1]))
        # Once the time grows with the size, steps are bound by arithmetic, and larger ones are in proportion.
        of_half = np.interp(size / 2, timed, seconds)
        if runner.group.largest(int(seconds[-1] > max(_LONG_PREFILL_SECONDS, 1.6 * of_half))):
            break
    start = min(_DEEP_CONTEXT[runner.device.type], max_context - steps[-1].counts[-1])
    deep = fastest(_dummy_prefills(runner, timed[-1], width, start=start))
    per_pair = max(deep - seconds[-1], 0) / (timed[-1] * start)

    attention = per_pair * np.array([sum(count**2 for count in step.counts) / 2 for step in steps])
    rest = _rising(np.maximum(seconds - attention, np.array(seconds) / 2))  # noise may overstate attention
    by_size = np.interp(sizes, timed, rest) * np.maximum(np.array(sizes) / timed[-1], 1)
    return PrefillCosts(sizes, by_size.tolist(), per_pair)


def _dummy_prefills(runner: Runner, tokens: int, width: int, *, start: int) -> Step:
    """Chunks of `width` tokens each. All of it writes to the scratch page."""
    counts = sorted(min(width, tokens - first) for first in range(0, tokens, width))
    return Step(
        rows=list(range(len(counts))),
        starts=[start] * len(counts),
        counts=counts,
        tokens=_varied_tokens(runner, tokens),
        sampled=[tokens - 1],
    )


def _varied_tokens(runner: Runner, count: int) -> list[int]:
    """They go to different experts."""
    vocab_size = runner.decoder.spec.vocab_size
    return [37 * place % vocab_size for place in range(count)]


def _rising(seconds: np.ndarray) -> np.ndarray:
    """A larger step is no faster, so where it seems so, the smaller one was disturbed."""
    return np.minimum.accumulate(seconds[::-1])[::-1]


def _admit_all(runner: Runner) -> None:
    first = dummy_step(runner, 1, 1)
    first.admitted = [
        Admission(
            row=row, sampling=SamplingParams(), tokens=[0], prompt_length=1, state_slot=min(1 + row, runner.state_slots)
        )
        for row in range(runner.max_batch_size)
    ]
    _seconds(runner, first)


def _fastest(runner: Runner, steps: list[Step], report: Callable[[Progress], None]) -> np.ndarray:
    _admit_all(runner)
    timed = _overlapped_seconds if runner.device.type == "cuda" else _seconds
    total = _ROUNDS[runner.device.type]
    rounds = []
    for done in range(total):
        report(Progress("timing steps", done, total))
        rounds.append([timed(runner, step) for step in steps])
    return np.min(rounds, 0)


def _launch(runner: Runner, step: Step) -> PendingResult:
    runner.forward(step)
    return runner.sample(step)


def _seconds(runner: Runner, step: Step) -> float:
    began = time.perf_counter()
    _launch(runner, step).wait()
    return time.perf_counter() - began


def _overlapped_seconds(runner: Runner, step: Step) -> float:
    """While serving, the host launches a step during the one before it, so the slower of the two sets the pace."""
    before = _launch(runner, step)
    began = time.perf_counter()
    pending = _launch(runner, step)
    on_host = time.perf_counter() - began
    before.wait()
    began = time.perf_counter()
    pending.wait()
    return max(on_host, time.perf_counter() - began)
