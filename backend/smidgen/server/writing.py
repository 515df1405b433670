"""Where a reply's details of each token, such as log-probabilities, are written out."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_INLINE_TOKENS = 64


async def written(write: Callable[[], T], tokens: int) -> T:
    """On a thread if there are many, which would hold up every stream. For a few, the thread would cost more."""
    return write() if tokens <= _INLINE_TOKENS else await asyncio.to_thread(write)
