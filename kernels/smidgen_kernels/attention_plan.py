"""A step's attention as lists of work, which the host makes and every layer without a window follows.

A *tile* is some tokens and a range of keys, for the prefill kernel. Its tokens are consecutive ones of a prefill, or
decode tokens that share those keys. A *lane* is the tiles that one program for each KV head takes in turn. A *piece* is
one decode token and a range of keys, for the decode kernel. Where a token's keys are in several tiles or pieces, each
leaves a *part* in a slot: its result, and the logarithm of its mass. A *join* merges a token's parts.

No launch depends on the lists' contents, so a CUDA graph that has room for them can follow any plan.
"""

from typing import NamedTuple

import torch

TO_THE_TOKEN = 2**30  # as the end of a range: up to the token's own key, wherever the device finds that
NO_SLOT = -1  # the result is final
TILE_COLUMNS = 6  # first token, first member, tokens, start, end, and which part of each member it is, or NO_SLOT
MEMBER_COLUMNS = 2  # token, first slot
PIECE_COLUMNS = 4  # token, start, end, slot
JOIN_COLUMNS = 3  # token, first slot, parts. With no parts, the result is 0


class PlanShape(NamedTuple):
    """What a plan must know of a layer and its kernels."""

    kv_heads: int
    head_size: int
    tile_tokens: int
    lanes: int  # that fill the card
    pieces: int  # likewise
    decode_cost: float  # of a piece's key, where a tile's is 1, while the two kernels run side by side


class Plan(NamedTuple):
    """The lists are int32, row after row, and may have room to spare. Ranges start on a page."""

    shape: PlanShape
    slots: int
    counts: torch.Tensor  # of pieces, and of joins
    lane_starts: torch.Tensor  # each lane's first tile, ending in the number of tiles
    tiles: torch.Tensor
    members: torch.Tensor
    pieces: torch.Tensor
    joins: torch.Tensor


class Parts(NamedTuple):
    """In float32."""

    results: torch.Tensor  # [slots, heads, head size]
    weights: torch.Tensor  # [slots, heads], in base 2

    @classmethod
    def empty(cls, out: torch.Tensor, slots: int, head_size: int) -> "Parts":
        shape = (max(slots, 1), out.shape[1], head_size)
        return cls(out.new_empty(shape, dtype=torch.float32), out.new_empty(shape[:2], dtype=torch.float32))
