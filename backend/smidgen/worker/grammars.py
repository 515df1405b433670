"""Follows each request that has a grammar, and says which tokens may come next.

All of llguidance's work is done on other threads, so that the loop can leave a slow grammar behind.
"""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

from llguidance import LLMatcher

from smidgen import host
from smidgen.grammar.matchers import MASK_SECONDS, compiled, complaint, grammar_tokenizer
from smidgen.messages import Outputs, Submit, Vocabulary
from smidgen.step import Masks

_MEAN_MASK_SECONDS, _GRACE_SECONDS = 0.01, 2  # an ordinary mask takes under a millisecond
_MASKS_PER_THREAD = 8


@dataclass
class Compiled:
    request: Submit
    matcher: LLMatcher
    token: int | None = None  # sampled, and not yet given to the matcher
    mask: bytes | None = None
    began: float | None = None  # while a mask is being made
    overtime: float = 0

    def make_mask(self) -> None:
        self.began = began = time.monotonic()
        if self.token is not None:
            self.matcher.consume_token(self.token)
        self.token, self.mask = None, self.matcher.compute_bitmask()
        self.overtime += time.monotonic() - began - _MEAN_MASK_SECONDS
        self.began = None

    def is_late(self) -> bool:
        return (began := self.began) is not None and time.monotonic() - began > MASK_SECONDS

    def complaint(self) -> str | None:
        if self.mask is None or self.overtime > _GRACE_SECONDS:
            return "it takes too long to follow"
        return complaint(self.matcher)


class Grammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = grammar_tokenizer(vocabulary)
        self._compilers = ThreadPoolExecutor(2, "smidgen-grammar")
        self._maskers = ThreadPoolExecutor(256, "smidgen-masks")  # it adds a thread only when none is idle
        self._at_once = min(8, host.core_limit() or 8, os.cpu_count() or 1)
        self._compiling: set[int] = set()
        self._following: dict[int, Compiled] = {}

    def compile(self, request: Submit, on_done: Callable[[Compiled], None]) -> None:
        self._compiling.add(request.request_id)
        self._compilers.submit(lambda: on_done(Compiled(request, compiled(self._tokenizer, request.grammar or ""))))

    def follow(self, grammar: Compiled) -> bool:
        """False if the request was aborted meanwhile."""
        if is_wanted := (request_id := grammar.request.request_id) in self._compiling:
            self._compiling.remove(request_id)
            self._following[request_id] = grammar
        return is_wanted

    def forget(self, request_id: int) -> None:
        self._compiling.discard(request_id)
        self._following.pop(request_id, None)

    def advance(self, outputs: Outputs) -> None:
        if not self._following:
            return
        for request_id, token in zip(outputs.request_ids, outputs.token_ids, strict=True):
            if grammar := self._following.get(request_id):
                grammar.token = token
        for request_id in (*outputs.finished, *outputs.failed):
            self.forget(request_id)

    def masks(self, request_ids: list[int]) -> tuple[Masks, dict[int, str]]:
        """For the requests that a step samples, by their places; and the requests that cannot go on, with the cause."""
        if not self._following:
            return {}, {}
        wanted = {place: each for place, each in enumerate(map(self._following.get, request_ids)) if each}
        self._make_masks(list(wanted.values()))
        masks, refused = {}, {}
        for place, grammar in wanted.items():
            if cause := grammar.complaint():
                refused[request_ids[place]] = f"structured_outputs cannot be followed further: {cause}"
            elif grammar.mask:
                masks[place] = grammar.mask
        return masks, refused

    def _make_masks(self, grammars: list[Compiled]) -> None:
        """One that is late is left to its thread, and has no mask."""
        for grammar in grammars:
            grammar.mask = None
        waiting = deque(grammars)

        def work() -> None:
            with contextlib.suppress(IndexError):
                while True:
                    waiting.popleft().make_mask()

        while any(grammar.mask is None and not grammar.is_late() for grammar in grammars):
            count = min(self._at_once, -(-len(waiting) // _MASKS_PER_THREAD))
            threads = [self._maskers.submit(work) for _ in range(count)]
            for done in wait(threads, MASK_SECONDS / 4).done:
                done.result()
            if not threads:
                time.sleep(0.005)
