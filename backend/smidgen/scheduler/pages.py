"""The KV cache's pages: who holds them, and which prefixes the idle ones still contain."""

import hashlib
from array import array
from collections import OrderedDict

from smidgen.step import SCRATCH_PAGE


def prefix_key(previous: bytes, tokens: list[int]) -> bytes:
    """Names a page by all the tokens up to its end. The hash is cryptographic, so no prompt can pose as another."""
    return hashlib.blake2b(previous + array("i", tokens).tobytes(), digest_size=32).digest()


def root_key(salt: str | None, is_long: bool, adapter_key: str | None) -> bytes:
    return hashlib.blake2b(repr((salt, is_long, adapter_key)).encode(), digest_size=32, person=b"salt").digest()


class PagePool:
    def __init__(self, total: int) -> None:
        self.total = total
        self._blank = list(range(SCRATCH_PAGE + total, SCRATCH_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, the longest unused first
        self._holders: dict[int, int] = {}
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}
        self.in_draft_cache: set[int] = set()  # the full pages that the draft model has computed too

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_by_key[self._key_by_page.pop(page)]
        self._holders[page] = 1
        self.in_draft_cache.discard(page)
        return page

    def find(self, key: bytes) -> int | None:
        return self._page_by_key.get(key)

    def is_idle(self, page: int) -> bool:
        return page in self._idle

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_by_key:
            self._page_by_key[key], self._key_by_page[page] = page, key

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a prefix's end is evicted before its start
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._key_by_page:
                    self._idle[page] = None
                else:
                    self._blank.append(page)
