"""Accepting drafts, with the case that tests it."""

from collections.abc import Iterator

import torch

from smidgen.ops.selection import Operation, triton_function
from smidgen.ops.target import Target
from smidgen_kernels.acceptance.reference import REJECTED, accept

__all__ = ["ACCEPT", "REJECTED"]

# By row: the drafts, and the tokens that are drawn.
_REQUESTS = {
    4: (list(range(15)), list(range(16))),
    0: ([5, 6, 7, 8], [5, 6, 9, 8, 1]),
    2: ([3, 4], [2, 4, 0]),
    6: ([1, 0], [1, -1, 7]),
    5: ([], [9]),
    1: ([], [3]),
}


def _cases(target: Target, _: None) -> Iterator[tuple[torch.Tensor, ...]]:
    drawn = [token for _, tokens in _REQUESTS.values() for token in tokens]
    inputs = [token for drafts, _ in _REQUESTS.values() for token in (9, *drafts)]
    rows = [row for row, (_, tokens) in _REQUESTS.items() for _ in tokens]
    yield target.ints(drawn), target.ints(inputs), target.ints(rows), target.ints(list(range(14))).view(2, -1)


ACCEPT = Operation(
    "accept", lambda *_: accept, (triton_function("acceptance", "accept", any_dtype=True),), _cases, writes_argument=3
)
