"""Decode in one kernel: convolution, delta rule and gated norm. A program holds one head's matrix in registers.

The state and the rings were written by earlier steps, so it loads them before it waits for its inputs.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from smidgen_kernels.gated_delta.reference import DeltaWeights
from smidgen_kernels.gated_delta.shared import L2_EPS, log_decay, sizes_of
from smidgen_kernels.gpu import Gpu, await_inputs
from smidgen_kernels.paging import PagedBatch
from smidgen_kernels.recurrence.gpu import block_for, earlier_taps, run_length, silu
from smidgen_kernels.recurrence.reference import RecurrentState
from smidgen_kernels.recurrence.runs import Accepted, StateBatch


@triton.jit(do_not_specialize=["tokens", "ring_length"])
def _decode(
    X: tl.tensor,
    GATES: tl.tensor,
    OUT: tl.tensor,
    MATRICES: tl.tensor,
    RINGS: tl.tensor,
    GATE_RINGS: tl.tensor,
    CONV: tl.tensor,
    DECAY: tl.tensor,
    DT_BIAS: tl.tensor,
    NORM: tl.tensor,
    ROWS: tl.tensor,
    POSITIONS: tl.tensor,
    SLOTS: tl.tensor,
    COUNTS: tl.tensor,
    tokens: tl.tensor,
    ring_length: tl.tensor,
    eps: tl.tensor,
    MODE: tl.constexpr,  # "single": every run is one token. "runs": some have drafts. "absorb": replay from the rings
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    WIDTH: tl.constexpr = CHANNELS + HEADS * VALUE_SIZE
    head = tl.program_id(0)
    first = tl.program_id(1).to(tl.int64)
    in_key = tl.arange(0, BLOCK_K) < KEY_SIZE
    in_value = tl.arange(0, BLOCK_V) < VALUE_SIZE
    own_values = head * VALUE_SIZE + tl.arange(0, BLOCK_V)
    start = tl.load(POSITIONS + first)
    count = 1
    if MODE == "absorb":
        if CHAINED:  # it reads nothing that the layer before it writes, so all layers absorb at once
            gdc_launch_dependents()
        slot = tl.load(SLOTS + first).to(tl.int64)
        count = tl.load(COUNTS + first)
    else:
        row = tl.load(ROWS + first)
        slot = tl.load(SLOTS + row).to(tl.int64)
        if slot == 0:  # padding
            await_inputs(CHAINED)
            tl.store(OUT + first * (HEADS * VALUE_SIZE) + own_values, 0.0, in_value)
            return
        if MODE == "runs":
            if tl.load(ROWS + first - 1, first > 0, -1) == row:
                return  # the program of its run's first token does it
            count = run_length(ROWS, first, row, tokens)

    in_matrix = in_key[:, None] & in_value[None, :]
    cells = tl.arange(0, BLOCK_K)[:, None] * VALUE_SIZE + tl.arange(0, BLOCK_V)[None, :]
    own_matrix = MATRICES + (slot * HEADS + head) * (KEY_SIZE * VALUE_SIZE) + cells
    matrix = tl.load(own_matrix, in_matrix & (start > 0), 0.0)
    ring = RINGS + slot * ring_length * CHANNELS
    gate_ring = GATE_RINGS + slot * ring_length * (2 * HEADS) + head
    of_q = head // (HEADS // KEY_HEADS) * KEY_SIZE + tl.arange(0, BLOCK_K)
    of_k = KEY_HEADS * KEY_SIZE + of_q
    of_v = 2 * KEY_HEADS * KEY_SIZE + own_values
    source = (ring, ring, ring_length, CONV)
    q_before = earlier_taps(source, of_q, in_key, start, 0, CHANNELS, WIDTH, TAPS)
    k_before = earlier_taps(source, of_k, in_key, start, 0, CHANNELS, WIDTH, TAPS)
    v_before = earlier_taps(source, of_v, in_value, start, 0, CHANNELS, WIDTH, TAPS)
    q_tap = tl.load(CONV + (TAPS - 1) * CHANNELS + of_q, in_key, 0.0)
    k_tap = tl.load(CONV + (TAPS - 1) * CHANNELS + of_k, in_key, 0.0)
    v_tap = tl.load(CONV + (TAPS - 1) * CHANNELS + of_v, in_value, 0.0)
    norm = tl.load(NORM + tl.arange(0, BLOCK_V), in_value, 0.0)
    decay = tl.load(DECAY + head)
    dt_bias = tl.load(DT_BIAS + head)
    if MODE != "absorb":
        await_inputs(CHAINED)

    for ahead in tl.range(0, count, num_stages=1):
        place = (start + ahead) % ring_length
        if MODE == "absorb":
            inputs = ring + place * CHANNELS
            gates = gate_ring + place * (2 * HEADS)
        else:
            inputs = X + (first + ahead) * WIDTH
            gates = GATES + (first + ahead) * (2 * HEADS) + head
            z = tl.load(inputs + CHANNELS + own_values, in_value, 0.0).to(tl.float32)
        raw_q = tl.load(inputs + of_q, in_key, 0.0)
        raw_k = tl.load(inputs + of_k, in_key, 0.0)
        raw_v = tl.load(inputs + of_v, in_value, 0.0)
        b = tl.load(gates)
        a = tl.load(gates + HEADS)
        q = silu(q_before + q_tap * raw_q.to(tl.float32))
        k = silu(k_before + k_tap * raw_k.to(tl.float32))
        v = silu(v_before + v_tap * raw_v.to(tl.float32))
        k *= tl.rsqrt(tl.sum(k * k) + L2_EPS)
        matrix *= tl.exp(log_decay(a, decay, dt_bias))
        delta = tl.sigmoid(b.to(tl.float32)) * (v - tl.sum(matrix * k[:, None], 0))
        matrix += k[:, None] * delta[None, :]
        if MODE != "absorb":
            o = tl.sum(matrix * q[:, None], 0) * tl.rsqrt((tl.sum(q * q) + L2_EPS) * KEY_SIZE)
            o *= tl.rsqrt(tl.sum(o * o) / VALUE_SIZE + eps) * norm * silu(z)
            tl.store(OUT + (first + ahead) * (HEADS * VALUE_SIZE) + own_values, o, in_value)
            # No program reads these places in this step.
            writes_keys = in_key & (head % (HEADS // KEY_HEADS) == 0)
            tl.store(ring + place * CHANNELS + of_q, raw_q, writes_keys)
            tl.store(ring + place * CHANNELS + of_k, raw_k, writes_keys)
            tl.store(ring + place * CHANNELS + of_v, raw_v, in_value)
            tl.store(gate_ring + place * (2 * HEADS), b)
            tl.store(gate_ring + place * (2 * HEADS) + HEADS, a)
        if MODE != "single":  # for the next token
            next_source = (inputs + WIDTH, ring, ring_length, CONV)
            in_x = 0 if MODE == "absorb" else ahead + 1
            q_before = earlier_taps(next_source, of_q, in_key, start + ahead + 1, in_x, CHANNELS, WIDTH, TAPS)
            k_before = earlier_taps(next_source, of_k, in_key, start + ahead + 1, in_x, CHANNELS, WIDTH, TAPS)
            v_before = earlier_taps(next_source, of_v, in_value, start + ahead + 1, in_x, CHANNELS, WIDTH, TAPS)
    if MODE == "runs":
        in_matrix &= count == 1
    tl.store(own_matrix, matrix, in_matrix)
    if MODE == "absorb":
        await_inputs(CHAINED)  # what follows the last layer's waits only for that one


def _launch(
    mode: str,
    runs: int,
    activations: tuple[torch.Tensor | None, ...],
    state: RecurrentState,
    weights: DeltaWeights,
    tables: tuple[torch.Tensor | None, ...],
    gpu: Gpu,
) -> None:
    _, heads, key_size, value_size = state.matrices.shape
    block_k = block_for(key_size)
    block_v = block_for(value_size)
    _decode[heads, runs](
        *activations, *state, weights.conv, weights.decay, weights.dt_bias, weights.norm.weight, *tables,
        runs, state.inputs.shape[1], weights.norm.eps, mode, **sizes_of(state, weights),
        TAPS=len(weights.conv), BLOCK_K=block_k, BLOCK_V=block_v,
        num_warps=8 if block_k * block_v > 128 * 128 else 4, **gpu.chaining,
    )  # fmt: skip


def decode(
    x: torch.Tensor,
    gates: torch.Tensor,
    state: RecurrentState,
    weights: DeltaWeights,
    batch: PagedBatch,
    states: StateBatch,
    out: torch.Tensor,
    gpu: Gpu,
) -> None:
    mode = "single" if batch.distinct_rows else "runs"
    tables = (batch.rows, batch.positions, states.slots, None)
    _launch(mode, batch.decode_tokens, (x, gates, out), state, weights, tables, gpu)


def absorb(state: RecurrentState, weights: DeltaWeights, accepted: Accepted, gpu: Gpu) -> torch.Tensor:
    tables = (None, accepted.positions, accepted.slots, accepted.counts)
    _launch("absorb", len(accepted.slots), (None, None, None), state, weights, tables, gpu)
    return state.matrices
