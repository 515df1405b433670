"""A plan gives each token each of its keys once, fits its graph, and keeps the lanes level."""

import random
from collections import defaultdict
from itertools import accumulate, pairwise

import numpy as np
import pytest

from smidgen.ops import PlanShape, Span, make_plan, room_for, spans_of
from smidgen_kernels import attention_plan as lists
from smidgen_kernels.attention import planner
from smidgen_kernels.attention_plan import NO_SLOT

LLAMA = PlanShape(kv_heads=8, head_size=128, tile_tokens=32, lanes=16, pieces=66, decode_cost=0.8)


def tables_of(plan):
    _, lane_starts, *tables = plan.lists
    widths = (lists.TILE_COLUMNS, lists.MEMBER_COLUMNS, lists.PIECE_COLUMNS, lists.JOIN_COLUMNS)
    return lane_starts.tolist(), *(each.reshape(-1, width).tolist() for each, width in zip(tables, widths, strict=True))


def keys_read(plan, positions):
    """For each token, the ranges that reach its result, as the kernels would read the lists."""
    lane_starts, tiles, members, pieces, joins = tables_of(plan)
    assert plan.lists[0].tolist() == [len(pieces), len(joins)] and lane_starts[-1] == len(tiles)
    for first_token, first, count, start, end, part in tiles:
        assert members[first][0] == first_token
        for ahead, (token, slot) in enumerate(members[first : first + count]):
            assert min(positions[first_token] + ahead + 1, end) == min(positions[token] + 1, end)
            pieces.append((token, start, end, NO_SLOT if part == NO_SLOT else slot + part))
    results, slots = defaultdict(list), {}
    for token, start, end, slot in pieces:
        keys = start, min(end, positions[token] + 1)
        assert start % 16 == 0 and keys[0] < keys[1] and slot not in slots and slot < plan.slots
        if slot == NO_SLOT:
            results[token].append([keys])
        else:
            slots[slot] = token, keys
    for token, first, parts in joins:
        taken = [slots.pop(slot) for slot in range(first, first + parts)]
        assert all(owner == token for owner, _ in taken)
        results[token].append([keys for _, keys in taken])
    assert not slots
    return {token: sorted(ranges) for token, [ranges] in results.items()}


def random_tree(rng, tokens, start, positions):
    end = start + 16 * rng.choice([1, 8, 9, 40, 300])
    positions[tokens] = [end + rng.choice([0, 1, 50, 3000]) for _ in tokens]
    yield tokens, end
    cut = rng.randrange(len(tokens) + 1)
    for some in (tokens[:cut], tokens[cut:]):
        if len(some) > 1 and rng.random() < 0.6:
            yield from random_tree(rng, some, end, positions)


@pytest.mark.parametrize("in_a_graph", [False, True])
def test_each_token_gets_each_key_once(in_a_graph):
    for seed in range(150):
        rng = random.Random(seed)
        shape = PlanShape(1, 64, rng.choice([1, 18, 32]), rng.choice([1, 3, 16, 66]), rng.choice([1, 66]), seed % 2)
        decodes = rng.choice([0, 1, 5, 70])
        positions = np.array([rng.randrange(2000) for _ in range(decodes)], int)
        sharing = rng.sample(range(decodes), rng.randint(0, decodes))
        spans = spans_of(list(random_tree(rng, sharing, 0, positions)))
        counts = [rng.choice([2, 33, 200]) for _ in range(rng.randrange(4))]
        positions = np.concatenate([positions, *(np.arange(count) + rng.choice([0, 127, 6000]) for count in counts)])
        size = len(positions) + rng.randint(1, 9) if in_a_graph else None
        plan = make_plan(shape, positions, list(accumulate(counts, initial=decodes)), spans, size)

        positions[:decodes] += rng.randrange(16)  # accepted drafts, which the host does not know of
        read = keys_read(plan, positions)
        assert sorted(read) == list(range(size or len(positions)))
        for token, ranges in read.items():
            ends = [0, *(end for _, end in ranges)]
            assert [start for start, _ in ranges] == ends[:-1]
            assert ends[-1] == (positions[token] + 1 if token < len(positions) else 0)
        if size:
            slots, lengths = room_for(shape, size, decodes)
            assert plan.slots <= slots and len(plan.lists[1]) == lengths[1]
            assert all(len(each) <= length for each, length in zip(plan.lists, lengths, strict=True))


@pytest.mark.parametrize("prefills", [[], [3072], [3] * 1024], ids=["none", "one", "many"])
def test_the_largest_graph_has_room_for_a_full_batch_in_prefixes_that_nest_deeper_than_spans_do(prefills):
    widths = {1024: 30_000, 64: 60_000, 8: 90_000, 2: 120_000}  # requests that share a prefix, and its end
    spans = spans_of((range(at, at + width), end) for width, end in widths.items() for at in range(0, 1024, width))
    assert {span.end for span in spans} == {30_000, 60_000, 90_000}
    positions = np.concatenate([120_000 + np.arange(1024), *(100_000 + np.arange(count) for count in prefills)])
    plan = make_plan(LLAMA, positions, list(accumulate(prefills, initial=1024)), spans, len(positions))
    slots, lengths = room_for(LLAMA, len(positions), 1024)
    assert plan.slots <= slots and all(len(each) <= length for each, length in zip(plan.lists, lengths, strict=True))
    read = keys_read(plan, positions)
    assert [sum(end - start for start, end in read[token]) for token in sorted(read)] == (positions + 1).tolist()


def test_a_prefix_is_read_once_for_each_tile_of_its_requests():
    plan = make_plan(LLAMA, np.full(64, 6200), [64], spans_of([(range(64), 6000)]))
    _, tiles, _, pieces, _ = tables_of(plan)
    assert sum(end - start for _, _, _, start, end, _ in tiles) == 2 * 6000
    assert min(start for _, start, _, _ in pieces) == 6000


def test_only_prefixes_that_pay_become_spans():
    prefixes = [([0, 1, 2, 3], 64), ([0, 1, 2], 1024), ([0, 1], 1200), ([], 2000), ([4], 5000), ([5, 6], 4096)]
    assert spans_of(prefixes) == [Span([0, 1, 2], 0, 1024), Span([5, 6], 0, 4096)]


@pytest.mark.parametrize(("cached", "tokens"), [(6000, 200), (8000, 1100), (0, 2000), (30000, 2)])
def test_a_chunk_fills_the_lanes_evenly(cached, tokens):
    positions = cached + np.arange(tokens)
    lane_starts, tiles, *_ = tables_of(make_plan(LLAMA, positions, [0, tokens], []))
    keys = [min(end, positions[first] + count) - start for first, _, count, start, end, _ in tiles]
    for_a_tile = planner.BLOCK * planner._TILE_OVERHEAD
    loads = [sum(keys[first:beyond]) + for_a_tile * (beyond - first) for first, beyond in pairwise(lane_starts)]
    assert len(loads) == LLAMA.lanes and max(loads) < 1.15 * sum(loads) / len(loads)
