"""What the Triton kernels need to know of the card, and what they all share."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

PTX = tl.constexpr(not triton.knobs.runtime.interpret)  # the interpreter runs no inline assembly
MAX_SPLIT_TILES = 1 << 14


@dataclass(frozen=True)
class Gpu:
    """Tiles follow from these values alone, so a test can run one card's variants on another."""

    capability: int  # 86 for sm_86
    processors: int
    shared_bytes: int  # the most that one block may use

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        card: Any = torch.cuda.get_device_properties(device)
        return cls(card.major * 10 + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin)

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def chaining(self) -> dict[str, Any]:
        """Launch arguments that let a kernel start while the one before it ends (programmatic dependent launch)."""
        return {"CHAINED": True, "launch_pdl": True} if self.is_hopper and PTX.value else {"CHAINED": False}


@triton.jit
def await_inputs(CHAINED: tl.constexpr) -> None:
    """Let the next kernel start, then wait for the last. A chained kernel touches no activation before this."""
    if CHAINED:
        gdc_launch_dependents()
        gdc_wait()


@triton.constexpr_function
def _claim_registers_ptx(count: int) -> str:
    return f"setmaxnreg.dec.sync.aligned.u32 {count}; mov.b32 $0, 0;"


@triton.jit
def claim_registers(COUNT: tl.constexpr) -> None:
    """A Hopper kernel that has this instruction is given its whole `maxnreg`. See `Tile.registers`."""
    if COUNT is not None:
        tl.inline_asm_elementwise(_claim_registers_ptx(COUNT), "=r", [], tl.int32, False, 1)


@functools.cache
def arrival_counters(device: torch.device) -> torch.Tensor:
    """One counter for each output tile of a split kernel. Kernels run on one stream, and leave them at zero."""
    return torch.zeros(MAX_SPLIT_TILES, dtype=torch.int32, device=device)


@triton.jit
def arrives_last(counter: tl.tensor, parts: tl.tensor) -> tl.tensor:
    """True in the one program that stores its part last. It adds the parts in a fixed order, so runs repeat."""
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == parts - 1
    if last:
        tl.store(counter, 0)
    return last


def ceil_div(a: int, b: int) -> int:
    """triton.cdiv costs microseconds a call on the host."""
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
