"""The requests that have a grammar, from compiling it to their last token."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from smidgen.grammar.matchers import compiled, grammar_tokenizer
from smidgen.messages import Outputs, Submit, Vocabulary
from smidgen.runner.token_filters import AwaitMasks, Masks
from smidgen.worker.masking import Follower, Masker


class Compiled(NamedTuple):
    request: Submit
    follower: Follower


class Grammars:
    def __init__(self, vocabulary: Vocabulary, device: torch.device) -> None:
        self._tokenizer = grammar_tokenizer(vocabulary)
        self._masker = Masker(vocabulary.size, device)
        self._compilers = ThreadPoolExecutor(2, "smidgen-grammar")
        self._compiling: set[int] = set()
        self._following: dict[int, Follower] = {}

    def compile(self, request: Submit, on_done: Callable[[Compiled], None]) -> None:
        def work() -> None:
            on_done(Compiled(request, Follower(compiled(self._tokenizer, request.grammar or ""))))

        self._compiling.add(request.request_id)
        self._compilers.submit(work)

    def follow(self, grammar: Compiled) -> bool:
        """False if the request was aborted meanwhile."""
        if is_wanted := (request_id := grammar.request.request_id) in self._compiling:
            self._compiling.remove(request_id)
            self._following[request_id] = grammar.follower
        return is_wanted

    def forget(self, request_id: int) -> None:
        self._compiling.discard(request_id)
        self._following.pop(request_id, None)

    def advance(self, outputs: Outputs) -> None:
        if not self._following:
            return
        for request_id, token in zip(outputs.request_ids, outputs.token_ids, strict=True):
            if follower := self._following.get(request_id):
                follower.tokens.append(token)
        for request_id in (*outputs.finished, *outputs.failed):
            self.forget(request_id)

    def begin_masks(self, request_ids: list[int], refuse: Callable[[int, str], None]) -> AwaitMasks | None:
        """For the requests that a step samples. `refuse` is told of those that cannot go on, with the cause."""
        wanted = {place: each for place, each in enumerate(map(self._following.get, request_ids)) if each}
        if not wanted:
            return None
        await_bits = self._masker.begin(list(wanted.values()))

        def wait() -> Masks:
            masks = Masks(list(wanted), await_bits())
            for place, follower in wanted.items():
                if cause := follower.complaint():
                    refuse(request_ids[place], f"structured_outputs cannot be followed further: {cause}")
            return masks

        return wait
