"""Quantization groups: which scale belongs to which weights."""

from collections.abc import Collection, Iterable

import torch

from smidgen.checkpoint.tensors import Tensors

USUAL_GROUP_SIZES = (16, 32, 64, 128, 256, 512, 1024)

Block = tuple[int, int]  # how many outputs and inputs share a scale


def find_group_size(tensors: Tensors, name: str, inputs: int, count: int, stated: Iterable[int | None]) -> int:
    """The size of `count` consecutive groups. The last may be short, so their number alone does not always tell."""
    fitting = [size for size in stated if size and size > 0 and -(-inputs // size) == count]
    if count == 1 or fitting:
        return inputs if count == 1 else fitting[0]
    possible = {size for size in USUAL_GROUP_SIZES if -(-inputs // size) == count}
    if inputs % count == 0:
        possible.add(inputs // count)
    if len(possible) != 1:
        raise tensors.error(name, f"has {count} groups for {inputs} inputs, and no group_size says how they are cut")
    return possible.pop()


def likely_group_size(inputs: int, count: int, stated: int | None) -> int:
    """For a weight's metadata, which must not fail where a tensor's values would tell."""
    sizes = (size for size in (stated, *USUAL_GROUP_SIZES) if size and size > 0 and -(-inputs // size) == count)
    return next(sizes, -(-inputs // count))


def check_groups(tensors: Tensors, name: str, groups: torch.Tensor, count: int) -> torch.Tensor:
    lowest, highest = map(int, groups.aminmax())
    if (lowest, highest) != (0, count - 1):
        raise tensors.error(name, f"names groups {lowest} to {highest}; the scales have 0 to {count - 1}")
    return groups.long()


def grid_shape(outputs: int, inputs: int, block: Block) -> tuple[int, int]:
    return -(-outputs // block[0]), -(-inputs // block[1])


def check_grid(
    tensors: Tensors, name: str, outputs: int, inputs: int, block: Block, dtypes: Collection[torch.dtype]
) -> tuple[int, ...]:
    """Its shape. Writers may leave out trailing dimensions of length 1, and ModelOpt puts one after each."""
    stored = tensors.shape(name)
    expected = grid_shape(outputs, inputs, block)
    is_shortened = (*stored, 1, 1)[:2] == expected and len(stored) < 2
    is_padded = stored == (expected[0], 1, expected[1], 1)
    return tensors.checked_shape(name, stored if is_shortened or is_padded else expected, dtypes)


def scale_dtype(tensors: Tensors, name: str) -> torch.dtype:
    """Once read: scales of one byte are widened."""
    dtype = tensors.dtype(name)
    return dtype if dtype.itemsize > 1 else torch.bfloat16


def read_grid(
    tensors: Tensors, name: str, outputs: int, inputs: int, block: Block, dtypes: Collection[torch.dtype]
) -> torch.Tensor:
    """A value for each block, as [outputs, groups]."""
    rows, columns = grid_shape(outputs, inputs, block)
    shape = check_grid(tensors, name, outputs=outputs, inputs=inputs, block=block, dtypes=dtypes)
    grid = tensors.read(name, shape, dtypes)
    if rows == outputs:
        return grid.reshape(rows, columns)
    # As bytes, since float8 lacks most operations.
    as_bytes = grid.reshape(rows, 1, columns).view(torch.uint8)
    return as_bytes.expand(-1, block[0], -1).flatten(0, 1)[:outputs].contiguous().view(grid.dtype)


def read_scales(
    tensors: Tensors, name: str, *, outputs: int, inputs: int, block: Block, dtypes: Collection[torch.dtype]
) -> torch.Tensor:
    """Like `read_grid`, in the type that `scale_dtype` gives."""
    scales = read_grid(tensors, name, outputs=outputs, inputs=inputs, block=block, dtypes=dtypes)
    if scales.dtype not in (torch.uint8, torch.float8_e8m0fnu):
        return scales.to(scale_dtype(tensors, name))
    if scales.view(torch.uint8).max() == 0xFF:
        raise tensors.error(name, "holds NaN or infinity")
    return _powers_of_two(scales)


def _powers_of_two(exponents: torch.Tensor) -> torch.Tensor:
    """E8M0 scales: 2 ** (byte - 127). They are bfloat16's exponent field, and 0 stands in for 2 ** -127."""
    return (exponents.view(torch.uint8).short() << 7).view(torch.bfloat16)
