"""What the quantized weights share: packed codes, and a scale for each output and group of inputs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar, Self, cast

import torch
import torch.nn.functional as F

KERNEL_GROUP_SIZES = {4: (128, 64, 32, 16), 8: (128, 64, 32)}  # by bits


def pack_codes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    if bits == 8:
        return codes.contiguous()
    even = F.pad(codes, (0, codes.shape[1] % 2))
    return even[:, 0::2] | even[:, 1::2] << 4


def unpack_codes(packed: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    return packed if bits == 8 else torch.stack((packed & 15, packed >> 4), -1).flatten(1)[:, :count]


@lru_cache(16)  # thousands of experts ask for the same
def consecutive_groups(inputs: int, size: int) -> torch.Tensor:
    return torch.arange(inputs, device="cpu") // size


def in_groups(values: torch.Tensor, size: int) -> torch.Tensor:
    """float32 [outputs, groups, size], with zeros after a short last group."""
    return F.pad(values.float(), (0, -values.shape[1] % size)).unflatten(1, (-1, size))


class GroupedWeight:
    """The base of a frozen dataclass that has these fields."""

    codes: torch.Tensor  # uint8 [outputs, ceil(inputs * bits / 8)], low nibble first
    scales: torch.Tensor  # float [outputs, groups]
    groups: torch.Tensor  # int64 [inputs], in any order; kept on the CPU

    BY_GROUP: ClassVar[tuple[str, ...]]  # the fields that are [outputs, groups]
    BY_OUTPUT: ClassVar[tuple[str, ...]]  # the other fields with a row for each output

    @property
    def encoding(self) -> tuple[Any, ...]:
        """The bits, then whatever else two weights must share to lie in one matrix."""
        raise NotImplementedError

    def _codes_of_zero(self, groups: torch.Tensor) -> torch.Tensor:
        """[outputs, len(groups)]"""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), len(self.groups)

    @cached_property
    def group_size(self) -> int | None:
        """The size of the groups if they are consecutive and the kernels take it. The last may be short."""
        inputs = len(self.groups)
        sizes = (size for size in KERNEL_GROUP_SIZES[self.encoding[0]] if -(-inputs // size) == self.scales.shape[1])
        return next((size for size in sizes if torch.equal(self.groups, consecutive_groups(inputs, size))), None)

    def _with(self, **fields: torch.Tensor) -> Self:
        return replace(cast(Any, self), **fields)

    def _unpacked(self) -> torch.Tensor:
        return unpack_codes(self.codes, self.encoding[0], len(self.groups))

    def take_out(self, outputs: torch.Tensor) -> Self:
        outputs = outputs.to(self.codes.device)
        return self._with(**{name: getattr(self, name)[outputs] for name in (*self.BY_OUTPUT, *self.BY_GROUP)})

    def with_codes_of_only(self, outputs: torch.Tensor, inputs: torch.Tensor) -> Self:
        """For a weight whose codes were read for these outputs and inputs alone, and the rest whole."""
        names = {*self.BY_OUTPUT, *self.BY_GROUP} - {"codes"}
        return self._with(groups=self.groups[inputs], **{name: getattr(self, name)[outputs] for name in names})

    def take_in(self, inputs: torch.Tensor) -> Self:
        return self._with(codes=pack_codes(self._unpacked()[:, inputs], self.encoding[0]), groups=self.groups[inputs])

    def sorted_by_group(self) -> tuple[Self, torch.Tensor | None]:
        """The same map with a `group_size`, and the input that each of its columns takes (None: the same one).

        Larger groups are cut up by repeating their scales. Groups that no size divides are padded with weights of 0.
        """
        if self.group_size:
            return self, None
        used, counts = self.groups.unique(return_counts=True)
        sizes = KERNEL_GROUP_SIZES[self.encoding[0]]
        size = next((size for size in sizes if not (counts[:-1] % size).any()), sizes[-1])
        padding = -counts % size
        sources = used.repeat_interleave((counts + padding) // size)
        if not padding[:-1].any():  # otherwise it is padded too, so that the kernels get a width that they like
            padding[-1] = 0
        # Padding columns are appended, so a stable sort leaves each at the end of its group.
        padded_groups = used.repeat_interleave(padding)
        order = torch.cat((self.groups, padded_groups)).argsort(stable=True)
        groups = torch.arange(len(order)) // size
        inputs = len(self.groups)
        regrouped = self._with(groups=groups, **{name: getattr(self, name)[:, sources] for name in self.BY_GROUP})
        if torch.equal(order, torch.arange(inputs)):
            return regrouped, None
        codes = torch.cat((self._unpacked(), self._codes_of_zero(padded_groups)), 1)[:, order]
        return regrouped._with(codes=pack_codes(codes, self.encoding[0])), order.where(order < inputs, 0)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self | None:
        first = parts[0]
        for part in parts:
            if (part.encoding, part.scales.shape[1]) != (first.encoding, first.scales.shape[1]):
                return None
            if not torch.equal(part.groups, first.groups):
                return None
        names = (*cls.BY_OUTPUT, *cls.BY_GROUP)
        return first._with(**{name: torch.cat([getattr(part, name) for part in parts]) for name in names})
