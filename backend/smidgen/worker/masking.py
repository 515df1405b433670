"""A step's grammar masks. They are made on other threads, so that the loop can leave a slow grammar behind.

One native call makes them all, since handing the GIL between threads costs more than the masks. That call cannot say
which grammar was slow, so after a slow one they are made singly, each against the clock.

A request with drafts has a mask after each. They are made on a copy of its matcher, because llguidance cannot roll back
a grammar that counts tokens, as a thinking budget does.
"""

import math
import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import consume_token_par, fill_next_token_bitmask, fill_next_token_bitmask_par

from smidgen.grammar.matchers import MASK_SECONDS, complaint
from smidgen.system import host

_SUSPECT_SECONDS = 0.01  # an ordinary mask takes under a millisecond
_GRACE_SECONDS = 2  # of all that one grammar's masks may take beyond that
_MOST_THREADS = 6


def usable_threads() -> int:
    return min(_MOST_THREADS, host.core_limit() or _MOST_THREADS, os.cpu_count() or 1)


class Follower:
    """One request's place in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._start = matcher
        self.matcher = matcher.deep_copy()
        self.tokens: list[int] = []
        self.consumed = 0  # of them, by the matcher
        self.drafts: list[int] | None = None  # in the step that it was masked for, until that is settled
        self.dead_end: str | None = None  # why it could not go on after one of them
        self.began: float | None = None  # while its mask is made singly
        self.overtime = 0.0

    def start_over(self) -> None:
        """Its matcher is held by a call that has been left behind."""
        self.matcher = self._start.deep_copy()
        self.consumed = 0

    @property
    def masks(self) -> int:
        return 1 + len(self.drafts or ())

    def forced(self) -> list[int]:
        """The tokens that must follow those of the step under way, if there is one.

        This is quick only because a mask was made here, in good time, and that has found them too.
        """
        is_masked = self.consumed == len(self.tokens) and (self.tokens or self.drafts is not None)
        if not is_masked or self.matcher.is_stopped():
            return []
        forced = self.matcher.compute_ff_tokens()
        if self.drafts is None:
            return forced
        accepted = 0
        while accepted < min(len(forced), len(self.drafts)) and forced[accepted] == self.drafts[accepted]:
            accepted += 1
        return forced[accepted + 1 :]

    def is_late(self) -> bool:
        began = self.began
        return began is not None and time.monotonic() - began > MASK_SECONDS

    def complaint(self) -> str | None:
        return "it takes too long to follow" if self.overtime > _GRACE_SECONDS else complaint(self.matcher)


class _Job(NamedTuple):
    """It holds all that a thread needs, so one that has been left behind touches no Follower."""

    matcher: LLMatcher
    tokens: list[int]  # to consume first
    drafts: list[int]
    row: int  # of its first mask


class _Calls(NamedTuple):
    consume: Callable[[list[tuple[LLMatcher, int]]], object]  # a token for each
    fill: Callable[[list[tuple[LLMatcher, int]], np.ndarray], object]  # a row for each


def _consume_each(tokens: list[tuple[LLMatcher, int]]) -> None:
    for matcher, token in tokens:
        matcher.consume_token(token)


def _fill_each(rows: list[tuple[LLMatcher, int]], bits: np.ndarray) -> None:
    for matcher, row in rows:
        fill_next_token_bitmask(matcher, bits, row)


def _make_masks(jobs: list[_Job], bits: np.ndarray, calls: _Calls) -> dict[int, str]:
    """Rows after a draft that is not allowed stay as they are. Returns the causes of dead ends, by a job's row."""
    for index in range(max(len(job.tokens) for job in jobs)):
        calls.consume([(job.matcher, job.tokens[index]) for job in jobs if index < len(job.tokens)])
    calls.fill([(job.matcher, job.row) for job in jobs], bits)
    dead_ends = {}
    ahead = 0
    while jobs := [
        job for job in jobs if ahead < len(job.drafts) and _allows(bits[job.row + ahead], job.drafts[ahead])
    ]:
        if not ahead:
            jobs = [job._replace(matcher=job.matcher.deep_copy()) for job in jobs]
        calls.consume([(job.matcher, job.drafts[ahead]) for job in jobs])
        ahead += 1
        calls.fill([(job.matcher, job.row + ahead) for job in jobs], bits)
        for job in jobs:
            if cause := complaint(job.matcher):
                bits[job.row + ahead] = 0  # llguidance would allow EOS, as if the answer were whole
                dead_ends[job.row] = cause
    return dead_ends


def _allows(mask: np.ndarray, token: int) -> bool:
    return bool(int(mask[token // 32]) >> token % 32 & 1)


def _first_rows(followers: list[Follower]) -> list[int]:
    """And last, how many rows there are."""
    return list(accumulate((each.masks for each in followers), initial=0))


class Masker:
    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._words = -(-vocab_size // 32)
        self._is_for_gpu = device.type == "cuda"
        self._at_once = usable_threads()
        self._native = LLExecutor(self._at_once)
        self._threads = ThreadPoolExecutor(256, "smidgen-masks")  # it adds a thread only when none is idle
        self._is_suspicious = False

    def begin(self, followers: list[Follower]) -> Callable[[], torch.Tensor]:
        """The function returned waits for a row of bits for each, and one after each of its drafts.

        Those of one with a complaint mean nothing.
        """
        if self._is_suspicious:
            return lambda: self._singly(followers)
        calls = _Calls(partial(consume_token_par, self._native), partial(fill_next_token_bitmask_par, self._native))
        *rows, masks = _first_rows(followers)
        bits = self._empty(masks)
        array = bits.numpy()
        jobs = []
        for each, row in zip(followers, rows, strict=True):
            jobs.append(_Job(each.matcher, each.tokens[each.consumed :], each.drafts or [], row))
            each.consumed = len(each.tokens)

        def work() -> tuple[dict[int, str], float]:
            began = time.monotonic()
            return _make_masks(jobs, array, calls), time.monotonic() - began

        def finish() -> torch.Tensor:
            try:
                dead_ends, seconds = made.result(MASK_SECONDS)
            except TimeoutError:
                self._native = LLExecutor(self._at_once)
                for each in followers:
                    each.start_over()
                return self._singly(followers)
            self._is_suspicious = seconds > _SUSPECT_SECONDS * (1 + masks / 16)
            for each, row in zip(followers, rows, strict=True):
                each.dead_end = dead_ends.get(row)
            return bits

        made = self._threads.submit(work)
        return finish

    def _empty(self, rows: int) -> torch.Tensor:
        """Pinned memory is reused, and fresh pages would cost more than the masks."""
        return torch.empty(rows, self._words, dtype=torch.int32, pin_memory=self._is_for_gpu)

    def _singly(self, followers: list[Follower]) -> torch.Tensor:
        *rows, masks = _first_rows(followers)
        bits = self._empty(masks)
        by_row = dict(zip(rows, followers, strict=True))
        waiting = deque(by_row.items())
        seconds: dict[int, float] = {}

        def work() -> None:
            while True:
                try:
                    row, each = waiting.popleft()
                except IndexError:
                    return
                # A mask has been made in good time after all but the newest.
                each.matcher.consume_tokens(each.tokens[each.consumed : -1])
                each.began = began = time.monotonic()
                newest = each.tokens[max(each.consumed, len(each.tokens) - 1) :]
                job = _Job(each.matcher, newest, each.drafts or [], row)
                each.dead_end = _make_masks([job], bits.numpy(), _Calls(_consume_each, _fill_each)).get(row)
                each.consumed = len(each.tokens)
                seconds[row] = time.monotonic() - began
                each.began = None

        threads = set()
        while any(row not in seconds and not each.is_late() for row, each in by_row.items()):
            if waiting:  # at first, and again behind a slow one
                threads.add(self._threads.submit(work))
            done, threads = wait(threads, MASK_SECONDS / 10)
            for thread in done:
                thread.result()
        excess = [seconds.get(row, math.inf) - _SUSPECT_SECONDS * each.masks for row, each in by_row.items()]
        for each, over in zip(followers, excess, strict=True):
            each.overtime += max(over, -each.overtime)
        self._is_suspicious = max(excess) > 0
        return bits
