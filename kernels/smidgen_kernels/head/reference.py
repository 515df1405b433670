"""The head's 8-bit copy, the bound on its error, and the torch reference.

Let w be a row of the head and v its copy, and let y be x as the first pass rounds it. Then, by Cauchy and Schwarz,

    |x.w - y.v| <= |x.(w - v)| + |(x - y).v| <= |x| |w - v| + |x - y| |v|.

y.v is a sum of integers, so it is exact. A token is left out only if the most that its logit can be is less than the
least that the logits of enough other tokens can be.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from smidgen_kernels.sampling.reference import SamplingTensors

MOST_ROWS = 32  # beyond this, the rows that are scored again add up to too much of the head
FEW_ROWS = 8  # likewise with top-k, which leaves more tokens in doubt
MOST_TOP_K = 64
TILE = 64  # tokens
STEP = 128  # inputs
ROOM = 1 + 2**-10  # for the rounding of the bound itself
_ROWS_AT_ONCE = 8192  # rounding takes float32 copies, which for a whole head are gigabytes


class Screen(NamedTuple):
    head: torch.Tensor  # [tokens, inputs]
    cap: float | None  # the sampler will get cap * tanh(logit / cap)
    codes: torch.Tensor  # int8 [tokens / TILE, inputs / STEP, TILE, STEP], padded
    facts: torch.Tensor  # float32 [3, tokens], padded: each row's scale, and what multiplies |x| and |x - y|

    @property
    def nbytes(self) -> int:
        """Beside the head."""
        return self.codes.nbytes + self.facts.nbytes


def empty_screen(head: torch.Tensor, cap: float | None) -> Screen:
    tiles = -(-len(head) // TILE)
    codes = head.new_empty(tiles, -(-head.shape[1] // STEP), TILE, STEP, dtype=torch.int8)
    return Screen(head, cap, codes, head.new_empty(3, tiles * TILE, dtype=torch.float32))


def screen_of(head: torch.Tensor, cap: float | None) -> Screen:
    screen = empty_screen(head, cap)
    inputs = head.shape[1]
    # Of any float32 sum of the products, even one that truncates, as a share of |x| |w|.
    summing_error = (inputs + 16) * 2**-23
    parts = (
        head.split(_ROWS_AT_ONCE),
        screen.codes.split(_ROWS_AT_ONCE // TILE),
        screen.facts.split(_ROWS_AT_ONCE, 1),
    )
    for rows, codes, facts in zip(*parts, strict=True):
        rows = F.pad(rows.float(), (0, -inputs % STEP, 0, -len(rows) % TILE))
        scales = (rows.abs().amax(1, keepdim=True) / 127).clamp(min=1e-30)
        rounded = (rows / scales).nan_to_num().round().clamp(-127, 127)
        errors = (rows - rounded * scales).norm(dim=1)
        lengths = rows.norm(dim=1) + errors
        codes.copy_(rounded.view(-1, TILE, codes.shape[1], STEP).transpose(1, 2))
        facts.copy_(torch.stack((scales[:, 0], (errors + summing_error * lengths) * ROOM, lengths * ROOM)))
    return screen


def most_rows_for(temperature: float, top_k: int, top_p: float, min_p: float) -> int:
    """Of a screened step with such a draw. Without top-k, top-p needs every logit, and so it is 0."""
    if temperature == 0 or (top_k, top_p, min_p) == (0, 1, 0):
        return MOST_ROWS
    return FEW_ROWS if 0 < top_k <= MOST_TOP_K else 0


def contending_logits(x: torch.Tensor, screen: Screen, sampling: SamplingTensors) -> torch.Tensor:
    """In float32, before the cap. A kernel may give -inf for any token that cannot change the row's draw."""
    return F.linear(x, screen.head).float()
