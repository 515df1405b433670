from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F

KERNEL_GROUP_SIZES = (128, 64, 32)
LOAD_TIME_GROUP_SIZE = 128


def pack_codes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    if bits == 8:
        return codes.contiguous()
    even = F.pad(codes, (0, codes.shape[1] % 2))
    return even[:, 0::2] | even[:, 1::2] << 4


def unpack_codes(packed: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    return packed if bits == 8 else torch.stack((packed & 15, packed >> 4), -1).flatten(1)[:, :count]


@dataclass(frozen=True)
class IntWeight:
    """weight[n, k] = (code[n, k] - zeros[n, groups[k]]) * scales[n, groups[k]]"""

    codes: torch.Tensor  # uint8 [outputs, ceil(inputs * bits / 8)], low nibble first
    scales: torch.Tensor  # float [outputs, groups]
    zeros: torch.Tensor  # uint8 [outputs, groups]
    groups: torch.Tensor  # int64 [inputs], in any order; kept on the CPU
    bits: int  # 4 or 8

    @classmethod
    def quantize(cls, values: torch.Tensor, bits: int) -> "IntWeight":
        """Round to the nearest code, over each group's own range."""
        inputs, top = values.shape[1], 2**bits - 1
        grouped = F.pad(values.float(), (0, -inputs % LOAD_TIME_GROUP_SIZE)).unflatten(1, (-1, LOAD_TIME_GROUP_SIZE))
        low, high = grouped.amin(2).clamp(max=0), grouped.amax(2).clamp(min=0)
        scales = ((high - low) / top).clamp(min=2**-24).half()
        zeros = (-low / scales).round().clamp(0, top)
        codes = (grouped / scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, top).byte().flatten(1)
        groups = torch.arange(inputs) // LOAD_TIME_GROUP_SIZE
        return cls(pack_codes(codes[:, :inputs], bits), scales, zeros.byte(), groups, bits)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), len(self.groups)

    @cached_property
    def group_size(self) -> int | None:
        """The size of the groups if they are consecutive and the kernels take it. The last may be short."""
        inputs = torch.arange(len(self.groups))
        if self.scales.shape[1] == self.groups[-1] + 1:
            return next((size for size in KERNEL_GROUP_SIZES if torch.equal(self.groups, inputs // size)), None)
        return None

    def _unpacked(self) -> torch.Tensor:
        return unpack_codes(self.codes, self.bits, len(self.groups))

    def dequantize(self) -> torch.Tensor:
        return (self._unpacked().float() - self.zeros[:, self.groups]) * self.scales[:, self.groups]

    def take_out(self, outputs: torch.Tensor) -> "IntWeight":
        return replace(self, codes=self.codes[outputs], scales=self.scales[outputs], zeros=self.zeros[outputs])

    def take_in(self, inputs: torch.Tensor) -> "IntWeight":
        return replace(self, codes=pack_codes(self._unpacked()[:, inputs], self.bits), groups=self.groups[inputs])

    def sorted_by_group(self) -> tuple["IntWeight", torch.Tensor | None]:
        """The same map with a `group_size`, and the input that each of its columns takes (None: the same one).

        Larger groups are cut up by repeating their scales. Groups that no size divides are padded with weights of 0.
        """
        if self.group_size:
            return self, None
        used, counts = self.groups.unique(return_counts=True)
        size = next((size for size in KERNEL_GROUP_SIZES if not (counts[:-1] % size).any()), KERNEL_GROUP_SIZES[-1])
        padding = -counts % size
        sources = used.repeat_interleave((counts + padding) // size)
        padding[-1] = 0
        # Padding columns are appended, so a stable sort leaves each at the end of its group.
        padded_groups = used.repeat_interleave(padding)
        order = torch.cat((self.groups, padded_groups)).argsort(stable=True)
        groups, inputs = torch.arange(len(order)) // size, len(self.groups)
        regrouped = replace(self, scales=self.scales[:, sources], zeros=self.zeros[:, sources], groups=groups)
        if torch.equal(order, torch.arange(inputs)):
            return regrouped, None
        codes = torch.cat((self._unpacked(), self.zeros[:, padded_groups]), 1)[:, order]
        return replace(regrouped, codes=pack_codes(codes, self.bits)), order.where(order < inputs, 0)

    @staticmethod
    def concat(parts: Sequence["IntWeight"]) -> "IntWeight | None":
        first = parts[0]
        for part in parts:
            if (part.bits, part.scales.shape[1]) != (first.bits, first.scales.shape[1]):
                return None
            if not torch.equal(part.groups, first.groups):
                return None
        return replace(
            first,
            codes=torch.cat([part.codes for part in parts]),
            scales=torch.cat([part.scales for part in parts]),
            zeros=torch.cat([part.zeros for part in parts]),
        )
