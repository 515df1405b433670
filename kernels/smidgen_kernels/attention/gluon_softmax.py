"""The running softmax of the Gluon prefill kernel. The card's power bounds that kernel, so each instruction counts."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

HEADROOM = gl.constexpr(8.0)  # in base 2: how far a score may pass the peak. Such a weight still fits float16


@gluon.jit
def for_rows(factors: gl.tensor, total: gl.tensor) -> gl.tensor:
    return gl.convert_layout(factors, gl.SliceLayout(1, total.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def as_operand(weights: gl.tensor, total: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Weights pass from step to step in float32. In 16 bits, each pair would be taken apart and packed again."""
    return gl.convert_layout(weights.to(DTYPE), gl.DotOperandLayout(0, total.type.layout, 2), assert_trivial=True)


@gluon.jit
def weigh_lazily(scores: gl.tensor, peak: gl.tensor, mass: gl.tensor, scale: gl.tensor) -> tuple[gl.tensor, ...]:
    """As `weigh`, but the decay is nearly always 1. The peak cancels out, so any that avoids overflow is exact."""
    highest = gl.max(scores, 1) * scale
    new_peak = gl.where(highest > peak + HEADROOM, highest, peak)
    weights = gl.exp2(scores * scale - new_peak[:, None])
    decay = gl.exp2(peak - new_peak)
    return weights, decay, new_peak, mass * decay + gl.sum(weights, 1)


@gluon.constexpr_function
def _decay_ptx(count: int) -> str:
    """Of `count` results, as many values, and their factors. Those alternate, two by two, between a thread's rows."""
    factors = 2 * count
    moves = "".join(f"mov.f32 ${at}, ${count + at};" for at in range(count))
    products = "".join(f"mul.f32 ${at}, ${at}, ${factors + at};" for at in range(count))
    test = f"setp.neu.f32 p, ${factors}, 1.0; setp.neu.or.f32 p, ${factors + 2}, 1.0, p; vote.sync.any.pred p, p, -1;"
    return f"{{ .reg .pred p; {test} {moves} @!p bra.uni KEPT; {products} KEPT: }}"


@gluon.constexpr_function
def _decay_constraints(count: int) -> str:
    return ",".join(["=r"] * count + ["r"] * 2 * count)


@gluon.jit
def decayed(total: gl.tensor, decay: gl.tensor) -> gl.tensor:
    """A warp whose rows all have a decay of 1 skips the products. Gluon can branch only for a whole warpgroup."""
    COUNT: gl.constexpr = total.shape[1] // 2
    return gl.inline_asm_elementwise(
        _decay_ptx(COUNT), _decay_constraints(COUNT), [total, for_rows(decay, total)], gl.float32, True, COUNT
    )
