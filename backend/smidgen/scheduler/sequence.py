"""A request as the scheduler follows it."""

import hashlib
import secrets
import time
from array import array

from smidgen.contracts.cache import PAGE_SIZE
from smidgen.contracts.messages import Submit
from smidgen.contracts.step import NO_ADAPTER
from smidgen.scheduler.images import keys_between
from smidgen.scheduler.proposers import Proposer

NO_ROW = -1


class Sequence:
    def __init__(self, request: Submit, short_context: int, proposer: Proposer | None, lookahead: int = 0) -> None:
        self.request = request
        self.proposer = proposer
        self._short_context = short_context
        self._lookahead = lookahead
        self.seed = secrets.randbits(64) if request.sampling.seed is None else request.sampling.seed
        self.tokens = list(request.prompt_ids)
        self.max_length = len(self.tokens) + request.max_tokens
        self.pending = 0  # tokens that planned steps will surely add, and that are not in `tokens` yet
        self.computed = 0  # positions that are surely in the cache once the planned steps have run
        self.cached_tokens: int | None = None  # its prefix-cache hit when first admitted
        self.submitted_at = time.monotonic()
        self.queue_seconds = 0.0  # until it was first admitted
        self.is_prefilling = False  # it has a row, and has yet to be given some of the tokens that it came with
        self.preempted_at = 0  # its length when that last happened
        self.drafts: list[int] = []  # in its newest step
        self.in_draft_cache = 0  # leading positions
        self.row = NO_ROW
        self.capacity = 0  # leading positions that have been given a page in every cache group
        self.published = 0  # leading pages that the prefix cache knows of
        self.to_score = 0 if request.sampling.prompt_logprobs is None else len(self.tokens) - 1
        self.scored = 0
        self.scores: list[float] = []
        self.top_scores: list[dict[int, float]] = []
        self.is_over = False
        self.is_long = len(self.tokens) > short_context
        self.adapter_slot = NO_ADAPTER
        self.state_slot = 0
        self._name_pages_anew()

    @property
    def length(self) -> int:
        """Once the planned steps have run, if they accept no draft."""
        return len(self.tokens) + self.pending

    @property
    def unverified_drafts(self) -> int:
        """The host does not know yet whether they were accepted."""
        return len(self.drafts) if self.pending else 0

    @property
    def is_spared(self) -> bool:
        """After preemption, until it has drawn a token. Otherwise it might be computed again and again for nothing."""
        return self.length == self.preempted_at

    def horizon(self) -> int:
        """The last position that is sampled as the next is. One step must not reach both it and those beyond."""
        first_stop = len(self.request.prompt_ids) + self.request.sampling.min_tokens
        ends = (self.max_length - 1, first_stop - 1, self._short_context)
        return min(end for end in ends if end >= self.length)

    def become_long(self) -> None:
        """Its keys will differ from those of a short sequence with the same tokens, so its pages get other names."""
        self.is_long = True
        self._name_pages_anew()

    def page_key(self, index: int) -> bytes:
        """Names a page by the tokens that it depends on. The hash is cryptographic: no prompt can pose as another."""
        while len(self._keys) <= index + 1:
            start = (len(self._keys) - 1) * PAGE_SIZE
            tokens = array("i", self.tokens[start : start + PAGE_SIZE + self._lookahead]).tobytes()
            if self.request.images:
                tokens += keys_between(self.request.images, start, start + PAGE_SIZE)
            self._keys.append(hashlib.blake2b(self._keys[-1] + tokens, digest_size=32).digest())
        return self._keys[index + 1]

    def _name_pages_anew(self) -> None:
        """A tuple's repr quotes each text, so no salt can pose as another tenant."""
        request = self.request
        adapter_key = request.adapter.key if request.adapter else None
        setting = (request.tenant, request.sampling.cache_salt, self.is_long, adapter_key)
        self._keys = [hashlib.blake2b(repr(setting).encode(), digest_size=32, person=b"salt").digest()]
