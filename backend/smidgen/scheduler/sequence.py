import secrets

from smidgen.messages import Submit
from smidgen.scheduler.guessers import Guesser
from smidgen.scheduler.pages import prefix_key, root_key
from smidgen.step import NO_ADAPTER, PAGE_SIZE, Step


class Sequence:
    """A request as the scheduler follows it."""

    def __init__(self, request: Submit, short_context: int, guesser: Guesser | None) -> None:
        self.request, self._short_context, self.guesser = request, short_context, guesser
        self.seed = secrets.randbits(64) if request.sampling.seed is None else request.sampling.seed
        self.tokens = list(request.prompt_ids)
        self.max_length = len(self.tokens) + request.max_tokens
        self.unseen = 0  # tokens that planned steps will surely add, and that are not in `tokens` yet
        self.computed = 0  # positions that are surely in the cache once the planned steps have run
        self.drafts: list[int] = []  # in its newest step
        self.in_draft_cache = 0  # leading positions
        self.row = -1
        self.pages: list[int] = []
        self.published = 0  # leading pages that the prefix cache knows of
        self.to_score = 0 if request.sampling.prompt_logprobs is None else len(self.tokens) - 1
        self.scored = 0
        self.scores: list[float] = []
        self.top_scores: list[dict[int, float]] = []
        self.is_over = False
        self.is_long = False
        self.adapter_slot = NO_ADAPTER
        self._name_pages_anew()

    @property
    def length(self) -> int:
        """Once the planned steps have run, if they accept no draft."""
        return len(self.tokens) + self.unseen

    @property
    def in_doubt(self) -> int:
        """The drafts of which it is not yet known whether they were accepted."""
        return len(self.drafts) if self.unseen else 0

    def horizon(self) -> int:
        """The last position that is sampled as the next is. One step must not reach both it and those beyond."""
        first_stop = len(self.request.prompt_ids) + self.request.sampling.min_tokens
        ends = (self.max_length - 1, first_stop - 1, self._short_context)
        return min(end for end in ends if end >= self.length)

    def add_page(self, page: int, step: Step) -> None:
        step.new_pages += (self.row, len(self.pages), page)
        self.pages.append(page)

    def become_long(self) -> None:
        """Its keys will differ from those of a short sequence with the same tokens, so its pages get other names."""
        self.is_long = True
        self._name_pages_anew()

    def _name_pages_anew(self) -> None:
        adapter = self.request.adapter
        self._keys = [root_key(self.request.sampling.cache_salt, self.is_long, adapter.key if adapter else None)]

    def page_key(self, index: int) -> bytes:
        while len(self._keys) <= index + 1:
            start = (len(self._keys) - 1) * PAGE_SIZE
            self._keys.append(prefix_key(self._keys[-1], self.tokens[start : start + PAGE_SIZE]))
        return self._keys[index + 1]
