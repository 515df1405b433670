"""How the rows of stacked experts fall into tiles. A tile has rows of one expert, and the host does not know which."""

import torch
import triton
import triton.language as tl

from smidgen_kernels.gpu import Gpu, await_inputs, ceil_div, power_of_two

_PAIRS = 128  # that a program of `_list_tiles` traces to their tokens


def most_row_tiles(rows: int, experts: int, height: int) -> int:
    """That any routing needs."""
    return min(experts, rows) + max(rows - experts, 0) // height


@triton.jit
def _find_tile(
    STARTS: tl.tensor, experts: tl.tensor, row_tile: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_E: tl.constexpr
) -> tl.tensor:
    """Three numbers in one word, which take one reduction and one load."""
    expert = tl.arange(0, BLOCK_E)
    start = tl.load(STARTS + expert, expert < experts, 0)
    end = tl.load(STARTS + expert + 1, expert < experts, 0)
    tiles = tl.cdiv(end - start, BLOCK_M)
    within = row_tile - tl.cumsum(tiles) + tiles
    found = expert.to(tl.int64) << 48 | (start + within * BLOCK_M).to(tl.int64) << 24 | end
    return tl.sum(tl.where((within >= 0) & (within < tiles), found, 0))


@triton.jit
def unpacked(entry: tl.tensor) -> tuple[tl.tensor, ...]:
    """The tile's expert, its first row, and the end of that expert's rows. A tile that is not needed has zeros."""
    return entry >> 48, (entry >> 24 & 0xFFFFFF).to(tl.int32), (entry & 0xFFFFFF).to(tl.int32)


@triton.jit
def expert_rows(
    STARTS: tl.tensor, experts: tl.tensor, row_tile: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_E: tl.constexpr
) -> tuple[tl.tensor, ...]:
    return unpacked(_find_tile(STARTS, experts, row_tile, BLOCK_M, BLOCK_E))


@triton.jit(do_not_specialize=["experts", "height", "pairs", "top_k"])
def _list_tiles(
    STARTS: tl.tensor,
    ROWS: tl.tensor,
    TILES: tl.tensor,
    TOKENS: tl.tensor,
    experts: tl.tensor,
    height: tl.tensor,
    pairs: tl.tensor,
    top_k: tl.tensor,
    BLOCK_E: tl.constexpr,
    PAIRS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    if ROWS is not None:
        pair = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
        tl.store(TOKENS + tl.load(ROWS + pair, pair < pairs), pair // top_k, pair < pairs)
    tl.store(TILES + tl.program_id(0), _find_tile(STARTS, experts, tl.program_id(0), height, BLOCK_E))


def list_tiles(
    starts: torch.Tensor, rows: int, experts: int, height: int, gpu: Gpu, rows_of_pairs: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """For a kernel whose programs work through many tiles: an entry for each, and zeros after the last.

    Given a routing's `rows`, it also finds the token of each row.
    """
    tiles = starts.new_empty(max(most_row_tiles(rows, experts, height), ceil_div(rows, _PAIRS)), dtype=torch.int64)
    tokens = None if rows_of_pairs is None else starts.new_empty(rows)
    top_k = 1 if rows_of_pairs is None else rows_of_pairs.shape[1]
    _list_tiles[(len(tiles),)](
        starts, rows_of_pairs, tiles, tokens, experts, height, rows, top_k, max(128, power_of_two(experts)), _PAIRS,
        num_warps=1, **gpu.chaining,
    )  # fmt: skip
    return tiles, tokens
