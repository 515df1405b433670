import torch
import triton
import triton.language as tl

from smidgen_kernels.gpu import Gpu, await_inputs, power_of_two


@triton.jit
def _add_rms_norm(
    X: tl.tensor,
    RESIDUAL: tl.tensor,
    WEIGHT: tl.tensor,
    ORDER: tl.tensor,
    NORMED: tl.tensor,
    TOTAL: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    live, at = column < width, tl.program_id(0) * width + column
    weight = tl.load(WEIGHT + column, live)
    if ORDER is not None:
        order = tl.load(ORDER + column, live, 0)
    await_inputs(CHAINED)
    total = (tl.load(X + at, live, 0.0).to(tl.float32) + tl.load(RESIDUAL + at, live, 0.0)).to(weight.dtype)
    tl.store(TOTAL + at, total, live)
    wide = total.to(tl.float32)
    normed = (wide * tl.rsqrt(tl.sum(wide * wide) / width + eps) * weight).to(weight.dtype)
    if ORDER is not None:
        normed = tl.gather(normed, order, 0)
    tl.store(NORMED + at, normed, live)


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float, order: torch.Tensor | None, gpu: Gpu
) -> tuple[torch.Tensor, torch.Tensor]:
    normed, total = torch.empty_like(x), torch.empty_like(x)
    block = max(1024, power_of_two(len(weight)))
    _add_rms_norm[(len(x),)](
        x, residual, weight, order, normed, total, len(weight), eps, block,
        num_warps=min(16, block // 256), **gpu.chaining,
    )  # fmt: skip
    return normed, total
