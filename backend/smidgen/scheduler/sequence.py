import secrets

from smidgen.messages import Submit
from smidgen.scheduler.pages import prefix_key, root_key
from smidgen.step import NO_ADAPTER, PAGE_SIZE


class Sequence:
    """A request as the scheduler follows it."""

    def __init__(self, request: Submit) -> None:
        self.request = request
        self.seed = secrets.randbits(64) if request.sampling.seed is None else request.sampling.seed
        self.tokens = list(request.prompt_ids)
        self.max_length = len(self.tokens) + request.max_tokens
        self.unseen = 0  # tokens that planned steps will sample, and that are not in `tokens` yet
        self.computed = 0  # positions that are in the cache once the planned steps have run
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
