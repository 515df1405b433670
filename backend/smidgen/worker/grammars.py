"""The requests that have a grammar, from compiling it to their last token."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch

from smidgen.contracts.messages import Outputs, Submit, Vocabulary
from smidgen.grammar.matchers import compiled, grammar_tokenizer
from smidgen.runner.sampling.filters import AwaitMasks, Masks
from smidgen.worker.masking import Follower, Masker, usable_threads

Refuse = Callable[[int, str], None]  # is told of a request that cannot go on, with the cause

_CANNOT_GO_ON = "structured_outputs cannot be followed further: "


class Compiled(NamedTuple):
    request: Submit
    follower: Future[Follower]


class Grammars:
    def __init__(self, vocabulary: Vocabulary, device: torch.device) -> None:
        self._tokenizer = grammar_tokenizer(vocabulary)
        self._masker = Masker(vocabulary.size, device)
        self._compilers = ThreadPoolExecutor(max(2, usable_threads()), "smidgen-grammar")
        self._compiling: set[int] = set()
        self._following: dict[int, Follower] = {}

    def compile(self, request: Submit, on_done: Callable[[Compiled], None]) -> None:
        """Anew for each request. A matcher's copies share its lexer, so one that outgrew its limit would fail all."""
        self._compiling.add(request.request_id)
        follower = self._compilers.submit(lambda: Follower(compiled(self._tokenizer, request.grammar or "")))
        follower.add_done_callback(lambda _: on_done(Compiled(request, follower)))

    def follow(self, grammar: Compiled, deliver: Callable[[Outputs], None]) -> bool:
        """False if the request was aborted meanwhile, or fails now."""
        if (request_id := grammar.request.request_id) not in self._compiling:
            return False
        self._compiling.remove(request_id)
        if error := grammar.follower.exception():
            deliver(Outputs(failed={request_id: f"compiling its grammar raised {type(error).__name__}"}))
            return False
        self._following[request_id] = grammar.follower.result()
        return True

    def forget(self, request_id: int) -> None:
        self._compiling.discard(request_id)
        self._following.pop(request_id, None)

    def advance(self, outputs: Outputs) -> None:
        """Before they are delivered. A request that has failed at a dead end after a draft is refused instead."""
        if not self._following:
            return
        for request_id, token in zip(outputs.request_ids, outputs.token_ids, strict=True):
            if follower := self._following.get(request_id):
                follower.tokens.append(token)
                follower.drafts = None
        for request_id in (*outputs.finished, *outputs.failed):
            follower = self._following.pop(request_id, None)
            if follower and follower.dead_end and outputs.failed.pop(request_id, None):
                outputs.refused[request_id] = _CANNOT_GO_ON + follower.dead_end

    def catch_up(self, refuse: Refuse) -> None:
        """Between steps that do not overlap, so that `forced` can begin with the very next token."""
        behind = {number: each for number, each in self._following.items() if each.consumed < len(each.tokens)}
        if behind:
            self._masker.begin(list(behind.values()))()
            _refuse_stuck(behind, refuse)

    def forced(self) -> dict[int, list[int]]:
        """By request, the tokens that must follow those of the step under way."""
        return {number: tokens for number, each in self._following.items() if (tokens := each.forced())}

    def begin_masks(self, request_ids: list[int], inputs: list[int], refuse: Refuse) -> AwaitMasks | None:
        """For the requests that a step samples. Each has a place, and then one for each draft, which is in `inputs`."""
        places = [place for place, request_id in enumerate(request_ids) if request_id in self._following]
        if not places:
            return None
        wanted: dict[int, Follower] = {}
        drafts: list[int] = []
        for place in places:
            request_id = request_ids[place]
            if request_id in wanted:
                drafts.append(inputs[place])
            else:
                follower = wanted[request_id] = self._following[request_id]
                drafts = follower.drafts = []
        await_bits = self._masker.begin(list(wanted.values()))

        def wait() -> Masks:
            masks = Masks(places, await_bits())
            _refuse_stuck(wanted, refuse)
            return masks

        return wait


def _refuse_stuck(followers: dict[int, Follower], refuse: Refuse) -> None:
    for request_id, follower in followers.items():
        if cause := follower.complaint():
            refuse(request_id, _CANNOT_GO_ON + cause)
