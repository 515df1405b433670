import torch
import triton
import triton.language as tl

from smidgen_kernels.activation.reference import Activation
from smidgen_kernels.gpu import Gpu, await_inputs, ceil_div

BLOCK = 1024


@triton.jit
def _silu_gate(GATE_UP: tl.tensor, Y: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr, CHAINED: tl.constexpr) -> None:
    await_inputs(CHAINED)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(GATE_UP + 2 * row * width + column, column < width).to(tl.float32)
    up = tl.load(GATE_UP + (2 * row + 1) * width + column, column < width)
    tl.store(Y + row * width + column, gate * tl.sigmoid(gate) * up, column < width)


def activate(gate_up: torch.Tensor, activation: Activation, gpu: Gpu) -> torch.Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    y = gate_up.new_empty(rows, width)
    _silu_gate[rows, ceil_div(width, BLOCK)](gate_up, y, width, BLOCK, **gpu.chaining)
    return y
