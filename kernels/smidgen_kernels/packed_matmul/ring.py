"""What the Gluon kernels share: one warp copies steps into a ring of buffers, and two warpgroups multiply them."""

import functools

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from smidgen_kernels.packed_matmul.output import gated

# Gluon has renamed these since Triton 3.6.
sync_warpgroup = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
_shared_layout = functools.cache(gl.NVMMASharedLayout)  # making one takes microseconds


@gluon.jit
def ring_barriers(STAGES: gl.constexpr, FILLERS: gl.constexpr = 1) -> tuple[gl.shared_memory_descriptor, ...]:
    """For each stage, one that says it is filled, and one that says both warpgroups have emptied it."""
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=FILLERS)
        mbarrier.init(emptied.index(stage), count=2)
    fence_async_shared()
    return filled, emptied


@gluon.jit
def pass_over(
    filled: gl.shared_memory_descriptor, emptied: gl.shared_memory_descriptor, first: gl.tensor, steps: gl.tensor
) -> None:
    """For a warpgroup that has no part in a tile."""
    STAGES: gl.constexpr = filled.shape[0]
    for count in range(first, first + steps):
        mbarrier.wait(filled.index(count % STAGES), count // STAGES & 1)
        sync_warpgroup()
        mbarrier.arrive(emptied.index(count % STAGES))


@gluon.jit
def tile_entry(listed: gl.tuple, row_tile: gl.tensor) -> gl.tensor:
    """From `expert_rows.list_tiles` and its length. It is 0 after the last."""
    return gl.load(listed[0] + row_tile, row_tile < listed[1], 0)


@gluon.jit
def store_product(
    Y: tma.tensor_descriptor,
    buffer: gl.shared_memory_descriptor,
    product: gl.tensor,
    first_row: gl.tensor,
    strip: gl.tensor,
    gate: gl.tuple,
) -> None:
    """A warpgroup's [64 outputs, rows]. Y's blocks are half as wide when the outputs are gated."""
    result = (gated(product, gate[0], gate[1]) if Y.block_shape[1] == 32 else product).to(Y.dtype)
    tma.store_wait(0)
    sync_warpgroup()
    buffer.store(gl.permute(result, (1, 0)))
    fence_async_shared()
    sync_warpgroup()
    _tma_store(Y, [first_row, strip * Y.block_shape[1]], buffer)


@gluon.jit
def await_stores() -> None:
    """Triton's wait covers only the reading of the buffer. The next kernel needs the writes."""
    gl.inline_asm_elementwise("cp.async.bulk.wait_group 0; mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


def descriptor(tensor: torch.Tensor, *block: int, swizzled: bool = True) -> TensorDescriptor:
    swizzle = block[-1] * tensor.element_size() if swizzled and len(block) > 1 else 0
    layout = _shared_layout(swizzle, 8 * tensor.element_size(), len(block))
    return TensorDescriptor.from_tensor(tensor, list(block), layout)
