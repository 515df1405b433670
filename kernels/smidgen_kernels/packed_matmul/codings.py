"""What the packer and the kernels must agree on about each coding. It needs no Triton, and so neither does a plan."""

from collections.abc import Sequence

import torch


def expansion_offset(bits: int, bfloat16: bool) -> int:
    """Setting an exponent above a code makes it the float `code + offset`, with no conversion instruction."""
    if not bfloat16:
        return 1024
    return 128 if bits == 4 else -128


def e4m3_factor(bfloat16: bool) -> float:
    """An FP8 number whose bits are moved into a wider float is too small by this, which its scale makes up for."""
    return 2.0**120 if bfloat16 else 2.0**8


def table_coding(table: Sequence[float], dtype: torch.dtype) -> str:
    """The values' bytes in hexadecimal. They are compiled into the kernel."""
    return bytes(torch.tensor(table, dtype=dtype, device="cpu").view(torch.uint8).tolist()).hex()


# This table is itself a float, so its bits can be moved into place instead.
E2M1_IN_BFLOAT16 = table_coding(
    [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)], torch.bfloat16
)
