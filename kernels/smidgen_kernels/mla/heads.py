"""Each head's own matrix, on the way into the latent space and on the way out. One kernel goes both ways."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from smidgen_kernels.gpu import Gpu, ceil_div, power_of_two
from smidgen_kernels.lora import layout
from smidgen_kernels.mla import tiles
from smidgen_kernels.mla.reference import HeadAdapters, LatentHeads
from smidgen_kernels.mla.rope import angles_at, copy_rotated

_TILE_WEIGHTS = 16384  # that a program loads before its wait
_RANKS = tl.constexpr(layout.ALIGNMENT)
_SLOT_ENTRIES = tl.constexpr(layout.PARTS * layout.ENTRY)


@triton.jit
def _adapted(
    x: tl.tensor,
    weights: tl.tensor,
    data: tl.tensor,
    entry: tl.tensor,
    inputs: tl.tuple,
    outputs: tl.tuple,
    LATENT: tl.constexpr,
    UP_WIDTH: tl.constexpr,
    ABSORBS: tl.constexpr,
) -> tl.tensor:
    """x times the weights with an adapter. `inputs` and `outputs` are rows or columns of `up`, and which are live."""
    k, live_k = inputs
    n, live_n = outputs
    rank = tl.load(entry)
    down = data + tl.multiple_of(tl.load(entry + 1), _RANKS)
    up = data + tl.multiple_of(tl.load(entry + 2), _RANKS)
    gains_start = tl.multiple_of(tl.load(entry + 3), _RANKS)
    if ABSORBS:
        gains = tl.load(data + gains_start + k, live_k & (gains_start >= 0), 0.0)
        x = (x * (1.0 + gains.to(tl.float32))[None, :]).to(x.dtype)
    y = tl.dot(x, weights)
    for first in tl.range(0, rank, _RANKS, num_stages=1):
        r = first + tl.arange(0, _RANKS)
        if ABSORBS:
            narrowing = tl.load(up + r[None, :] * UP_WIDTH + k[:, None], live_k[:, None], 0.0)
            widening = tl.load(down + r[:, None] * LATENT + n[None, :], live_n[None, :], 0.0)
        else:
            narrowing = tl.load(down + r[None, :] * LATENT + k[:, None], live_k[:, None], 0.0)
            widening = tl.load(up + r[:, None] * UP_WIDTH + n[None, :], live_n[None, :], 0.0)
        y = tl.dot(tl.dot(x, narrowing).to(x.dtype), widening, y)
    if not ABSORBS:
        gains = tl.load(data + gains_start + n, live_n & (gains_start >= 0), 0.0)
        y *= 1.0 + gains.to(tl.float32)[None, :]
    return y


@triton.jit(do_not_specialize=["tokens"])
def _multiply_by_head(
    X: tl.tensor,
    UP: tl.tensor,
    Y: tl.tensor,
    ROTATION: tl.tensor,
    POSITIONS: tl.tensor,
    TILES: tl.tensor,
    DATA: tl.tensor,
    TABLE: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    VALUE: tl.constexpr,
    LATENT: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_P: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """With a `ROTATION` it absorbs queries, and rotates their rope values. Without, it makes values of latents."""
    ABSORBS: tl.constexpr = ROTATION is not None
    INPUTS: tl.constexpr = PLAIN if ABSORBS else LATENT
    OUTPUTS: tl.constexpr = LATENT if ABSORBS else VALUE
    CARRIED: tl.constexpr = 2 * PAIRS if ABSORBS else 0
    if CHAINED:  # at once, since the weights take several trips to memory, and attention has its own to make
        gdc_launch_dependents()
    head = tl.program_id(1)
    k = tl.arange(0, BLOCK_K)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    live_k = k < INPUTS
    live_n = n < OUTPUTS
    if ABSORBS:
        in_up_k = head * (PLAIN + VALUE) + k
        in_up_n = n
        offsets = in_up_k[:, None] * LATENT + in_up_n[None, :]
    else:
        in_up_k = k
        in_up_n = head * (PLAIN + VALUE) + PLAIN + n
        offsets = in_up_k[:, None] + in_up_n[None, :] * LATENT
    weights = tl.load(UP + offsets, live_k[:, None] & live_n[None, :], 0.0)
    if TILES is None:
        token = tl.program_id(2) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    else:
        tile = TILES + tl.program_id(2) * (1 + BLOCK_T)
        slot = tl.load(tile).to(tl.int64)
        token = tl.load(tile + 1 + tl.arange(0, BLOCK_T))[:, None]
    live = (token >= 0) & (token < tokens)
    source = X + (token.to(tl.int64) * HEADS + head) * (INPUTS + CARRIED)
    target = Y + (token.to(tl.int64) * HEADS + head) * (OUTPUTS + CARRIED)
    if ABSORBS:
        pair = tl.arange(0, BLOCK_P)[None, :]
        angles = angles_at(ROTATION, tl.load(POSITIONS + token, live, 0), pair, PAIRS)
    if CHAINED:
        gdc_wait()
    x = tl.load(source + k[None, :], live & live_k[None, :], 0.0)
    if ABSORBS:
        turns = live & (pair < PAIRS) & (tl.program_id(0) == 0)
        copy_rotated(source + PLAIN + pair, target + LATENT + pair, turns, angles, PAIRS)
    if TILES is None:  # noqa: SIM114 (this one is decided when compiling)
        y = tl.dot(x, weights)
    elif slot < 0:
        y = tl.dot(x, weights)
    else:
        UP_WIDTH: tl.constexpr = (HEADS * (PLAIN + VALUE) + _RANKS - 1) // _RANKS * _RANKS
        y = _adapted(
            x, weights, DATA + slot * capacity, TABLE + slot * _SLOT_ENTRIES, (in_up_k, live_k), (in_up_n, live_n),
            LATENT, UP_WIDTH, ABSORBS,
        )  # fmt: skip
    tl.store(target + n[None, :], y, live & live_n[None, :])


def multiply_by_head(
    x: torch.Tensor,
    heads: LatentHeads,
    positions: torch.Tensor | None,
    adapters: HeadAdapters | None,
    out: torch.Tensor,
    gpu: Gpu,
) -> None:
    """With `positions`, from queries to absorbed ones. Without, from mixes of latents to values."""
    count, _, latent = heads.up.shape
    pairs = heads.rotation.shape[2]
    inputs, outputs = (latent, heads.value_size) if positions is None else (heads.plain, latent)
    block_k = tiles.dot_size(inputs)
    block_n = min(max(_TILE_WEIGHTS // block_k, 16), tiles.dot_size(outputs))
    if adapters:
        block_t = layout.TILE_TOKENS
        token_tiles = len(adapters.tiles) // (1 + block_t)
        of_adapters: tuple[torch.Tensor | None, ...] = (adapters.tiles, adapters.layer.data, adapters.layer.table)
    else:
        block_t = 16 if len(x) <= tiles.FEW_TOKENS else 64
        token_tiles = ceil_div(len(x), block_t)
        of_adapters = (None, None, None)
    _multiply_by_head[ceil_div(outputs, block_n), count, token_tiles](
        x, heads.up, out, None if positions is None else heads.rotation, positions, *of_adapters, len(x),
        adapters.layer.data.stride(0) if adapters else None, count, heads.plain, heads.value_size, latent, pairs,
        block_t, block_k, block_n, power_of_two(pairs), **gpu.chaining,
    )  # fmt: skip
