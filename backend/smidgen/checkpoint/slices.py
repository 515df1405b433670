"""Weight slices: the part that is read from disk, when a rank needs only some of a weight's outputs or inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from smidgen.weights import DenseWeight, Weight

# Whole blocks are read. One fills whole words at any bits, and holds whole groups for quantizing while loading.
BLOCK = 128


@dataclass(frozen=True)
class Axis:
    length: int
    wanted: torch.Tensor | None = None  # int64, on the CPU, in any order; None: all of it

    @staticmethod
    def join(axes: Sequence["Axis"]) -> "Axis":
        """Of modules that lie end to end in one."""
        length = 0
        wanted = []
        for axis in axes:
            wanted.append(length + axis.indices)
            length += axis.length
        return Axis(length, torch.cat(wanted))

    @staticmethod
    def interleave(axes: Sequence["Axis"], groups: int) -> "Axis":
        """Like `join`, of a module that has the first group's share of each, then the second group's, and so on."""
        joined = Axis.join(axes)
        by_group = torch.arange(joined.length).view(groups, -1)
        shares = by_group.split([axis.length // groups for axis in axes], 1)
        return Axis(joined.length, torch.cat([share.flatten() for share in shares])[joined.wanted])

    @property
    def indices(self) -> torch.Tensor:
        return torch.arange(self.length) if self.wanted is None else self.wanted

    def take(self, places: torch.Tensor) -> "Axis":
        return Axis(self.length, self.indices[places.cpu()])

    @cached_property
    def runs(self) -> list[range]:
        """What is read: the blocks that hold something wanted."""
        if self.wanted is None:
            return [range(self.length)]
        runs: list[range] = []
        for start in (BLOCK * (self.wanted // BLOCK).bincount().nonzero()[:, 0]).tolist():
            first = runs.pop().start if runs and runs[-1].stop == start else start
            runs.append(range(first, min(start + BLOCK, self.length)))
        return runs

    @cached_property
    def read(self) -> torch.Tensor:
        return torch.cat([torch.arange(run.start, run.stop) for run in self.runs])

    @cached_property
    def count(self) -> int:
        return sum(map(len, self.runs))

    def slices(self, bits: int = 1, word_bits: int = 1) -> list[slice]:
        """The runs in a stored tensor, whose elements may be words that hold several values."""
        return [slice(run.start * bits // word_bits, -(-run.stop * bits // word_bits)) for run in self.runs]

    @cached_property
    def places(self) -> torch.Tensor | None:
        """Where the wanted values lie among those read. None: just as they are."""
        if self.wanted is None or torch.equal(self.wanted, self.read):
            return None
        return torch.searchsorted(self.read, self.wanted)


class WeightSlice(NamedTuple):
    outputs: Axis
    inputs: Axis

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs.length, self.inputs.length

    def cut(self, bits: int = 1, word_bits: int = 1) -> tuple[list[slice], list[slice]]:
        """For `Tensors.read`, of a tensor with a row for each output, in which words may hold several inputs."""
        return self.outputs.slices(), self.inputs.slices(bits, word_bits)

    def fit(self, weight: Weight) -> Weight:
        """Cuts the scales and groups of a weight to its codes, which alone were read in part."""
        if isinstance(weight, DenseWeight) or (self.outputs.count, self.inputs.count) == self.shape:
            return weight
        return weight.with_codes_of_only(self.outputs.read, self.inputs.read)

    def wanted(self, weight: Weight) -> Weight:
        if (outputs := self.outputs.places) is not None:
            weight = weight.take_out(outputs)
        inputs = self.inputs.places
        return weight if inputs is None else weight.take_in(inputs)
