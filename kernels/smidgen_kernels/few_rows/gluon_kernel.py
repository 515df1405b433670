"""The kernel for few rows on Hopper. It has no loop: a program holds all the weights of 16 outputs in its registers.

It loads them before its wait, so a small matrix arrives while the kernels before it run, and no sum is split among
programs. It also rounds its own inputs to FP8, adds a bias, and adds up a token's experts.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from smidgen_kernels.activation.triton_kernel import clamped
from smidgen_kernels.carveout import use_common_carveout
from smidgen_kernels.few_rows.layouts import Layout, Matrix, layout_of, plan_for
from smidgen_kernels.few_rows.steps import (
    along,
    half_of,
    load_groups,
    load_live,
    load_words,
    multiply_step,
    share_inputs,
)
from smidgen_kernels.fp8_matmul.rounding import scale_for
from smidgen_kernels.packed_matmul.output import GATES, open_gate


@gluon.jit
def _reciprocal(x: gl.tensor) -> gl.tensor:
    """What a division does for normal numbers. Its branch for the others would keep the steps from overlapping."""
    estimate = gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)
    return gl.fma(estimate, gl.fma(-x, estimate, 1.0), estimate)


@gluon.jit
def _rounded(steps: gl.tuple, static_scale: gl.tensor, limit: gl.tensor) -> gl.tuple:
    """Each step's FP8 values as float16, and each row's scale in its lane."""
    values = ()  # type: tuple[gl.tensor, ...]
    scales = ()  # type: tuple[gl.tensor, ...]
    for index in gl.static_range(len(steps)):
        peak = gl.abs(steps[index].to(gl.float32))
        for axis in gl.static_range(4, 1, -1):
            peak = gl.max(peak, axis, keep_dims=True)
        scale = gl.where(static_scale > 0, static_scale, scale_for(gl.minimum(peak, limit)))
        values += ((steps[index].to(gl.float32) * _reciprocal(scale)).to(gl.float8e4nv).to(gl.float16),)
        if scale.shape[1] == 1:
            scales += (scale,)
        else:
            scales += (gl.sum(gl.where(along(1, 4) == along(3, 4), scale, 0.0), 1, keep_dims=True),)
    return values, scales


@gluon.jit
def _store(
    sums: gl.tensor,
    Y: gl.tensor,
    rows: gl.tensor,
    output: gl.tensor,
    outputs: gl.tensor,
    linear: gl.tensor,
    cubic: gl.tensor,
    LIMIT: gl.constexpr,
    RELU2: gl.constexpr,
) -> None:
    """Adds up the warps' sums. The last axis is dropped, or each of its eight registers would be stored."""
    total = gl.sum(gl.max(sums, 4), 0, keep_dims=True)
    lane = gl.max(along(3, 4), 4)
    if RELU2:
        total *= gl.maximum(total, 0.0)
    if linear != 0:
        is_gate = gl.max(along(1, 2), 4) == 0
        gate = gl.sum(gl.where(is_gate, total, 0.0), 1, keep_dims=True)
        up = gl.sum(gl.where(is_gate, 0.0, total), 1, keep_dims=True)
        if LIMIT is not None:
            gate, up = clamped(gate, up, LIMIT)
        gated = gl.program_id(0) * 8 + gl.max(along(2, 8), 4)
        gl.store(Y + lane * outputs + gated, open_gate(gate, up, linear, cubic), (gated < outputs) & (lane < rows))
    else:
        plain = gl.max(output, 4)
        gl.store(Y + lane * outputs + plain, total, (plain < outputs) & (lane < rows))


@gluon.jit(do_not_specialize=["rows", "outputs", "half"])
def _few_rows(
    X: gl.tensor,
    CODES: gl.tensor,
    SCALES: gl.tensor,
    OUTPUT_SCALES: gl.tensor,
    BIAS: gl.tensor,
    EXPERTS: gl.tensor,
    SHARES: gl.tensor,
    Y: gl.tensor,
    rows: gl.tensor,
    outputs: gl.tensor,
    padded_outputs: gl.tensor,
    half: gl.tensor,
    static_scale: gl.tensor,
    input_limit: gl.tensor,
    linear: gl.tensor,
    cubic: gl.tensor,
    ROWS: gl.constexpr,
    INPUTS: gl.constexpr,
    TOP_K: gl.constexpr,
    KIND: gl.constexpr,
    BITS: gl.constexpr,
    SPAN: gl.constexpr,
    CODING: gl.constexpr,
    ROUNDS: gl.constexpr,
    LIMIT: gl.constexpr,
    RELU2: gl.constexpr,
) -> None:
    """With SHARES, a row of Y is the sum over a token's experts. With only EXPERTS, there is a row for each of them."""
    WARPS: gl.constexpr = gl.num_warps()
    STEPS: gl.constexpr = (INPUTS + 127) // 128
    SUMMED: gl.constexpr = 1 if SHARES is None else TOP_K
    TURNS: gl.constexpr = (SUMMED * STEPS + WARPS - 1) // WARPS
    # The experts' first kernel waits for the routing, and lets the second start only then. So that need not wait.
    WAITS_FIRST: gl.constexpr = EXPERTS is not None and SHARES is None
    tile = gl.program_id(0)
    row = gl.program_id(1)
    warp = along(0, WARPS)
    run = along(1, 2)
    if KIND == "fp8_stack":
        n = tile // 16 * 256 + run * 128 + tile % 16 * 8 + along(2, 8)
        output = run * half + tile * 8 + along(2, 8)
    else:
        output = tile * 16 + run * 8 + along(2, 8)
        n = gl.minimum(output, outputs - 1) if KIND == "rows" else output
    CODES = CODES.to(gl.pointer_type(gl.int16))
    if WAITS_FIRST:
        gdc_wait()

    expert = gl.load(EXPERTS + row) if WAITS_FIRST else gl.to_tensor(0)
    loaded = ()  # type: tuple[gl.tuple, ...]
    for turn in gl.static_range(TURNS):
        step = turn * WARPS + warp
        live = step < SUMMED * STEPS if (turn + 1) * WARPS > SUMMED * STEPS else None
        factor = 1.0
        if SHARES is not None:
            pair = row * TOP_K + gl.minimum(step // STEPS, TOP_K - 1)
            expert = gl.load(EXPERTS + pair)
            factor = gl.load(SHARES + pair)
            step %= STEPS
        first = expert * padded_outputs
        pieces = load_words(CODES + first.to(gl.int64) * (STEPS * 8 * BITS), n, step, live, KIND, BITS, INPUTS)
        groups = ()  # type: tuple[gl.tensor, ...]
        scale = 1.0
        if KIND == "packed" and BITS < 16:
            groups = load_groups(SCALES + first * (STEPS * 128 // SPAN), n, step, live, padded_outputs, BITS, SPAN)
        elif OUTPUT_SCALES is not None:
            scale = gl.load(OUTPUT_SCALES + first + n)
        elif KIND == "fp8_stack":
            scale = load_live(SCALES + ((first // 256 + tile // 16) * STEPS + step) * 2 + run, live)
        elif KIND == "fp8":
            scale = load_live(SCALES + step * padded_outputs + n, live)
        loaded += ((pieces, groups, scale, factor),)
    total = 0.0
    if BIAS is not None:
        for turn in gl.static_range((SUMMED + WARPS - 1) // WARPS):
            choice = turn * WARPS + warp
            share = 1.0
            if SHARES is not None:
                expert = gl.load(EXPERTS + row * TOP_K + choice, choice < TOP_K, 0)
                share = gl.load(SHARES + row * TOP_K + choice, choice < TOP_K, 0.0)
            total = total + gl.load(BIAS + expert * padded_outputs + n, choice < SUMMED, 0.0).to(gl.float32) * share
    gdc_launch_dependents()
    if not WAITS_FIRST:
        gdc_wait()

    X += (row // TOP_K if WAITS_FIRST else row * SUMMED) * INPUTS
    xs = ()  # type: tuple[gl.tensor, ...]
    for turn in gl.static_range(TURNS):
        step = turn * WARPS + warp
        k = step % STEPS * 128 + along(2, 8) * 16 + along(3, 4) * 4 + along(4, 4)
        x_row = step // STEPS + gl.minimum(along(1, ROWS), rows - 1)
        xs += (gl.load(X + x_row * INPUTS + k, (step < SUMMED * STEPS) & (k < INPUTS), 0.0),)
    if ROUNDS:
        xs, x_scales = _rounded(xs, static_scale, input_limit)
    shared = ()  # type: tuple[gl.shared_memory_descriptor, ...]
    for turn in gl.static_range(TURNS):
        shared += (share_inputs(xs[turn], KIND, BITS),)
    for turn in gl.static_range(TURNS):
        pieces, groups, scale, factor = loaded[turn]
        if ROUNDS:
            scale = scale * x_scales[turn]
        elif CODING == "int" and SPAN == 128:
            scale = half_of(groups[0], 1, X.dtype.element_ty).to(gl.float32)
        sums = multiply_step(pieces, groups, shared[turn], gl.constexpr((KIND, BITS, SPAN, CODING)))
        total = total + sums * (scale * factor)

    _store(total, Y + row * outputs, rows, output, outputs, linear, cubic, LIMIT, RELU2)


def _launch(
    x: torch.Tensor, layout: Layout, experts: torch.Tensor | None = None, shares: torch.Tensor | None = None
) -> torch.Tensor:
    top_k = 1 if experts is None else experts.shape[1]
    rows = len(x) * top_k if shares is None else len(shares)
    together = rows if experts is None else 1
    plan = plan_for(layout, x.shape[1], 1 if shares is None else top_k, together)
    assert plan
    y = x.new_empty(rows, layout.outputs)
    kernel = _few_rows[layout.tiles, rows // together](
        x.contiguous(), layout.codes, layout.scales, layout.output_scales, layout.bias, experts, shares, y, together,
        layout.outputs, layout.padded_outputs, layout.half, layout.input_scale, layout.input_limit, *GATES[layout.gate],
        plan.rows, x.shape[1], top_k, layout.kind, layout.bits, layout.span, layout.coding, layout.rounds_inputs,
        layout.gate_limit, layout.relu2, num_warps=plan.warps, maxnreg=plan.registers, launch_pdl=True,
    )  # fmt: skip
    use_common_carveout(kernel)
    return y


def multiply(x: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None) -> torch.Tensor:
    """With a bias, the matrix has no gate."""
    return _launch(x, layout_of(matrix)._replace(bias=bias))


def into_experts(x: torch.Tensor, experts: torch.Tensor, stack: Matrix) -> torch.Tensor:
    """A row for each of each token's `experts`."""
    return _launch(x, layout_of(stack), experts)


def out_of_experts(x: torch.Tensor, experts: torch.Tensor, shares: torch.Tensor, stack: Matrix) -> torch.Tensor:
    """From those rows to each token's weighted sum. It must follow `into_experts`, which has waited for the routing."""
    return _launch(x, layout_of(stack), experts, shares)
