"""Makes a step's `Plan` on the host: which keys are read once for many tokens, and how the work fills the card."""

import heapq
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np

from smidgen_kernels.attention_plan import (
    JOIN_COLUMNS,
    MEMBER_COLUMNS,
    NO_SLOT,
    PIECE_COLUMNS,
    TILE_COLUMNS,
    TO_THE_TOKEN,
    PlanShape,
)

BLOCK = 128  # keys. Ranges are cut into whole ones
_TILE_OVERHEAD = 2.5  # blocks that take as long as a tile's beginning and end
_MOST_NESTED = 3  # spans of one token
_KEYS_FOR_A_SPAN = 512  # reading them again takes as long as one more tile does
_KEYS_FOR_A_PART = 128  # likewise, for a token's part to be stored and joined
_LEAST_SHARE = 0.25  # of the lanes. Beside many pieces, short tiles wait long for each of their loads
_MANY_WAVES = 12  # of tiles. Then little is lost at the end, and the card hands them out better than lanes do


class Span(NamedTuple):
    """Keys that these decode tokens all read from the same pages."""

    tokens: Sequence[int]
    start: int
    end: int

    @property
    def saved(self) -> int:
        """Keys that are not read again, less what that costs."""
        count = len(self.tokens)
        return (count - 1) * (self.end - self.start) - count * _KEYS_FOR_A_PART - _KEYS_FOR_A_SPAN


class HostPlan(NamedTuple):
    slots: int
    lists: tuple[np.ndarray, ...]  # those of a `Plan`


class _Tile(NamedTuple):
    blocks: int
    first_member: int
    tokens: int
    start: int
    end: int
    last_cut: int  # in blocks. Each of its tokens must have a key in every part


class _Share(NamedTuple):
    """What one lane takes of a tile."""

    tile: int
    start: int
    end: int
    part: int


def spans_of(prefixes: Iterable[tuple[Sequence[int], int]]) -> list[Span]:
    """Those that pay, of a tree of prefixes. Each is its tokens and its end, and comes before those within it."""
    spans = []
    reached: dict[int, tuple[int, int]] = {}  # by token: the end of its spans, and their number
    for tokens, end in prefixes:
        start, nested = reached.get(tokens[0], (0, 0)) if tokens else (end, 0)
        span = Span(tokens, start, end)
        if nested < _MOST_NESTED and span.saved > 0:
            spans.append(span)
            reached.update(dict.fromkeys(tokens, (end, nested + 1)))
    return spans


def room_for(shape: PlanShape, tokens: int, decodes: int) -> tuple[int, tuple[int, ...]]:
    """The most slots, and the most length of each list, in a plan that is made for a graph."""
    members = tokens + (_MOST_NESTED - 1) * decodes
    pieces = decodes + shape.pieces
    lengths = (
        2,
        shape.lanes + 1,
        (members + shape.lanes) * TILE_COLUMNS,
        members * MEMBER_COLUMNS,
        pieces * PIECE_COLUMNS,
        tokens * JOIN_COLUMNS,
    )
    return members + shape.lanes * shape.tile_tokens + pieces, lengths


def make_plan(
    shape: PlanShape,
    positions: np.ndarray,
    prefill_starts: Sequence[int],
    spans: Sequence[Span],
    graph_size: int | None = None,
) -> HostPlan:
    """The device may add to the positions. In a graph, the tokens that follow these are padding."""
    decodes = prefill_starts[0]
    shared = np.fromiter(chain.from_iterable(span.tokens for span in spans), np.int64)
    members = np.concatenate((shared, np.arange(decodes, len(positions))))
    own_starts = np.zeros(decodes, np.int64)
    span_ends = np.array([span.end for span in spans], np.int64).repeat([len(span.tokens) for span in spans])
    np.maximum.at(own_starts, shared, span_ends)
    own_keys = positions[:decodes].astype(np.int64) + 1 - own_starts
    tiles = _tiles_of(shape, positions, prefill_starts, spans)
    if graph_size is None and len(tiles) >= _MANY_WAVES * shape.lanes:
        lanes = [[_Share(index, tiles[index].start, tiles[index].end, 0)] for index in _longest_first(tiles)]
    else:
        lanes = _fill_lanes(tiles, _lanes_beside(shape, tiles, int(own_keys.sum())))
    shares = np.array(list(chain.from_iterable(lanes)), np.int64).reshape(-1, len(_Share._fields))
    of_tile, starts, ends, parts = shares.T
    first_members, tile_tokens = np.array([(tile.first_member, tile.tokens) for tile in tiles], int).reshape(-1, 2).T
    piece_length, piece_counts = _cut_decodes(shape, own_keys)

    owners = np.concatenate((members, np.arange(decodes)))
    counts = np.concatenate((np.bincount(of_tile, minlength=len(tiles)).repeat(tile_tokens), piece_counts))
    first_slots, joins = _give_slots(owners, counts, graph_size or len(positions))
    firsts = first_members[of_tile]
    parts = np.where(first_slots[firsts] == NO_SLOT, NO_SLOT, parts)
    pieces = _pieces_of(own_starts, piece_length, piece_counts, first_slots[len(members) :])
    unused_lanes: list[list[_Share]] = [[]] * (shape.lanes - len(lanes) if graph_size else 0)
    lists = (
        np.array((len(pieces), len(joins))),
        np.array(list(accumulate(map(len, lanes + unused_lanes), initial=0))),
        np.stack((members[firsts], firsts, tile_tokens[of_tile], starts, ends, parts), 1),
        np.stack((members, first_slots[: len(members)]), 1),
        pieces,
        joins,
    )
    return HostPlan(int(joins[:, 2].sum()), tuple(each.ravel() for each in lists))


def _tiles_of(
    shape: PlanShape, positions: np.ndarray, prefill_starts: Sequence[int], spans: Sequence[Span]
) -> list[_Tile]:
    tiles = []
    member = 0
    for span in spans:
        blocks = -(-(span.end - span.start) // BLOCK)
        for first in range(0, len(span.tokens), shape.tile_tokens):
            tokens = min(shape.tile_tokens, len(span.tokens) - first)
            tiles.append(_Tile(blocks, member, tokens, span.start, span.end, blocks - 1))
            member += tokens
    for first, beyond in pairwise(prefill_starts):
        end = int(positions[first]) + beyond - first
        for position in range(int(positions[first]), end, shape.tile_tokens):
            tokens = min(shape.tile_tokens, end - position)
            tiles.append(_Tile(-(-(position + tokens) // BLOCK), member, tokens, 0, TO_THE_TOKEN, position // BLOCK))
            member += tokens
    return tiles


def _longest_first(tiles: list[_Tile]) -> list[int]:
    return sorted(range(len(tiles)), key=lambda index: -tiles[index].blocks)


def _lanes_beside(shape: PlanShape, tiles: list[_Tile], decode_keys: int) -> int:
    """Tiles wait for arithmetic and pieces for memory, so the tiles leave the pieces their share of the processors."""
    blocks = sum(tile.blocks for tile in tiles)
    work = (blocks + _TILE_OVERHEAD * len(tiles)) * BLOCK
    share = max(work / max(work + shape.decode_cost * decode_keys, 1), _LEAST_SHARE)
    return max(1, min(blocks, shape.lanes, int(share * shape.lanes + 0.75)))


def _fill_lanes(tiles: list[_Tile], count: int) -> list[list[_Share]]:
    """To one level: with whole tiles while those fit, and then with parts of the others. No lane ends two cuts."""
    level = (sum(tile.blocks for tile in tiles) + _TILE_OVERHEAD * (len(tiles) + count - 1)) / count
    lanes: list[list[_Share]] = [[] for _ in range(count)]
    loads = [(0.0, lane) for lane in range(count)]  # a heap

    def give(share: _Share, blocks: int) -> None:
        load, lane = loads[0]
        lanes[lane].append(share)
        heapq.heapreplace(loads, (load + _TILE_OVERHEAD + blocks, lane))

    def room() -> int:
        return max(1, -int((loads[0][0] + _TILE_OVERHEAD - level) // 1))

    too_long = []
    for index in _longest_first(tiles):
        tile = tiles[index]
        if tile.blocks <= room():
            give(_Share(index, tile.start, tile.end, 0), tile.blocks)
        else:
            too_long.append(index)
    for index in too_long:
        tile = tiles[index]
        done = 0
        part = 0
        while (cut := done + room()) < tile.last_cut:
            give(_Share(index, tile.start + done * BLOCK, tile.start + cut * BLOCK, part), cut - done)
            done = cut
            part += 1
        give(_Share(index, tile.start + done * BLOCK, tile.end, part), tile.blocks - done)
    return lanes


def _cut_decodes(shape: PlanShape, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The length of each token's pieces, and their number. A token is cut only if it would outlast the others."""
    usual = max(BLOCK, -(-int(keys.sum()) // shape.pieces))
    wanted = np.maximum((keys + usual // 2) // usual, 1)
    step = BLOCK // 4
    lengths = -(-keys // (wanted * step)) * step
    return lengths, -(-keys // lengths)


def _give_slots(owners: np.ndarray, counts: np.ndarray, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """The first of each owner's `counts` slots, and the joins. A token's slots are consecutive."""
    totals = np.bincount(owners, counts, tokens).astype(np.int64)
    is_final = totals == 1
    counts = np.where(is_final[owners], 0, counts)
    order = owners.argsort(kind="stable")
    first_slots = np.empty_like(counts)
    first_slots[order] = counts[order].cumsum() - counts[order]
    first_slots[is_final[owners]] = NO_SLOT
    joined = np.flatnonzero(~is_final)
    return first_slots, np.stack((joined, totals[joined].cumsum() - totals[joined], totals[joined]), 1)


def _pieces_of(starts: np.ndarray, lengths: np.ndarray, counts: np.ndarray, first_slots: np.ndarray) -> np.ndarray:
    """The longest first, so that the last to end are short."""
    order = (-lengths).argsort(kind="stable")
    tokens = order.repeat(counts[order])
    parts = np.arange(len(tokens)) - (counts[order].cumsum() - counts[order]).repeat(counts[order])
    firsts = starts[tokens] + parts * lengths[tokens]
    ends = np.where(parts == counts[tokens] - 1, TO_THE_TOKEN, firsts + lengths[tokens])
    return np.stack((tokens, firsts, ends, first_slots[tokens] + parts), 1)
