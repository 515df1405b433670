"""How a program finds its work: in the step's `Plan` if it has one, and else from its own number.

That is a run-time choice, so a plan makes no variant. Without one, the kernels get a tensor that they never read.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from smidgen_kernels import attention_plan as lists
from smidgen_kernels.attention_plan import Plan
from smidgen_kernels.paging import PagedBatch

TO_THE_TOKEN = tl.constexpr(lists.TO_THE_TOKEN)
NO_SLOT = tl.constexpr(lists.NO_SLOT)
TILE_COLUMNS = tl.constexpr(lists.TILE_COLUMNS)
MEMBER_COLUMNS = tl.constexpr(lists.MEMBER_COLUMNS)
PIECE_COLUMNS = tl.constexpr(lists.PIECE_COLUMNS)


def tile_count(batch: PagedBatch, group: int, pairs: int) -> int:
    """For each KV head, without a plan. Some are empty."""
    return (len(batch.positions) - batch.decode_tokens) * group // pairs + len(batch.prefill_starts) - 1


def tile_arguments(batch: PagedBatch, plan: Plan | None) -> tuple[torch.Tensor | int, ...]:
    """The prefill kernels' `STARTS`, `TILES`, `MEMBERS` and `chunks`, which is 0 with a plan."""
    if plan:
        return plan.lane_starts, plan.tiles, plan.members, 0
    return *[batch.prefill_starts] * 3, len(batch.prefill_starts) - 1


def piece_arguments(batch: PagedBatch, plan: Plan | None) -> tuple[torch.Tensor, torch.Tensor, int]:
    """The decode kernels' `COUNTS`, `PIECES` and `planned`."""
    return (plan.counts, plan.pieces, 1) if plan else (batch.positions, batch.positions, 0)


@triton.jit
def await_inputs_first() -> None:
    """As `await_inputs`, but the next kernel starts only afterwards, since a plan's pieces do not wait."""
    gdc_wait()
    gdc_launch_dependents()


@triton.jit
def keep_the_chain(is_needed: tl.tensor) -> None:
    """The first program waits for the kernel before, even if it has no work, so that this one cannot end sooner."""
    if (tl.program_id(0) + tl.program_id(1) == 0) & is_needed:
        gdc_wait()


@triton.jit
def own_piece(COUNTS: tl.tensor, PIECES: tl.tensor, planned: tl.tensor) -> tuple[tl.tensor, ...]:
    """Whether the program has one, its token, the bounds of its keys, and its slot."""
    index = tl.program_id(1)
    piece = PIECES + index * PIECE_COLUMNS
    is_listed = planned != 0
    return (
        index < tl.load(COUNTS, is_listed, TO_THE_TOKEN),
        tl.load(piece, is_listed, index),
        tl.load(piece + 1, is_listed, 0),
        tl.load(piece + 2, is_listed, TO_THE_TOKEN),
        tl.load(piece + 3, is_listed, NO_SLOT),
    )


@triton.jit
def own_tiles(work: tl.tuple) -> tuple[tl.tensor, ...]:
    """A range of indexes, each of which is a tile and a KV head."""
    _positions, STARTS, _tiles, chunks, kv_heads, _group, count = work
    first = tl.program_id(0)
    stride = tl.num_programs(0)
    if chunks == 0:
        lane = first // kv_heads
        first = tl.load(STARTS + lane) * kv_heads + first % kv_heads
        count = tl.load(STARTS + lane + 1) * kv_heads
        stride = kv_heads
    return first, count, stride


@triton.jit
def _first_tile(STARTS: tl.tensor, chunk: tl.tensor, group: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    """Leaves every chunk enough tiles, with no table of them to build."""
    return (tl.load(STARTS + chunk) - tl.load(STARTS)) * group // PAIRS + chunk


@triton.jit
def place_tile(
    tile: tl.tensor, STARTS: tl.tensor, chunks: tl.tensor, group: tl.tensor, PAIRS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The first token of a tile's chunk, that chunk's pairs, and the tile's first among them."""
    chunk = 0
    beyond = chunks
    while beyond - chunk > 1:
        middle = (chunk + beyond) // 2
        if _first_tile(STARTS, middle, group, PAIRS) <= tile:
            chunk = middle
        else:
            beyond = middle
    first_token = tl.load(STARTS + chunk)
    pairs = (tl.load(STARTS + chunk + 1) - first_token) * group
    return first_token, pairs, (tile - _first_tile(STARTS, chunk, group, PAIRS)) * PAIRS


@triton.jit
def tile_at(work: tl.tuple, index: tl.tensor, PAIRS: tl.constexpr) -> tuple[tl.tuple, ...]:
    """Its rows, which are pairs of a token and a query head; its keys; and where a plan puts its result.

    Positions count from the tile's first key. Tokens that share keys lie beyond them all, so they can be taken for
    consecutive ones too. An empty tile's keys end at 0.
    """
    POSITIONS, STARTS, TILES, chunks, kv_heads, group, count = work
    first_member = 0
    first_pair = 0
    start = 0
    end = TO_THE_TOKEN
    part = NO_SLOT
    if chunks == 0:
        tile = TILES + index // kv_heads * TILE_COLUMNS
        first_token = tl.load(tile)
        first_member = tl.load(tile + 1)
        pairs = tl.load(tile + 2) * group
        start = tl.load(tile + 3)
        end = tl.load(tile + 4)
        part = tl.load(tile + 5)
    else:  # the last tiles see the most keys, so they come first
        first_token, pairs, first_pair = place_tile((count - 1 - index) // kv_heads, STARTS, chunks, group, PAIRS)
    position = tl.load(POSITIONS + first_token)
    end = tl.minimum(end, position + (tl.minimum(first_pair + PAIRS, pairs) - 1) // group + 1)
    end = tl.where(first_pair < pairs, end - start, 0)
    return (first_token, first_pair, pairs), (start, end, position - start), (first_member, part)


@triton.jit
def member_of(
    MEMBERS: tl.tensor, first_member: tl.tensor, member: tl.tensor, is_listed: tl.tensor, first_token: tl.tensor
) -> tl.tensor:
    """The token that has this place in its tile."""
    return tl.load(MEMBERS + (first_member + member) * MEMBER_COLUMNS, is_listed, first_token + member)


@triton.jit
def slot_of(MEMBERS: tl.tensor, result: tl.tuple, member: tl.tensor, is_live: tl.tensor) -> tl.tensor:
    first_member, part = result
    return tl.load(MEMBERS + (first_member + member) * MEMBER_COLUMNS + 1, is_live, 0) + part
