"""The device's room for adapters, and the way from an adapter's whole matrices to one rank's part of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch

from smidgen.checkpoint import Axis
from smidgen.errors import CheckpointError, ConfigError
from smidgen.ops import Ops
from smidgen.ops.lora import Packed, Part, Site, SiteShape, pack, room
from smidgen.weights import Adapter, Lora

BaseRows = Callable[[str, Axis, int], torch.Tensor]  # a module's float32 weights, from its name, outputs and inputs


@dataclass(frozen=True)
class Source:
    """Which outputs and inputs of which stored module some weights are, in their order."""

    name: str
    outputs: Axis
    inputs: Axis

    def take_out(self, outputs: torch.Tensor) -> Self:
        return replace(self, outputs=self.outputs.take(outputs))

    def take_in(self, inputs: torch.Tensor) -> Self:
        return replace(self, inputs=self.inputs.take(inputs))


class Adapting(NamedTuple):
    """A step's tokens by slot, or those of the rows that the head is given."""

    slots: "AdapterSlots"
    tiles: torch.Tensor


class AdapterSite:
    """A projection that adapters can change. Its parts are its outputs, end to end."""

    def __init__(
        self,
        ops: Ops,
        parts: Sequence[Source],
        gate: str | None = None,
        may_read_early: bool = False,
        is_embedding: bool = False,
    ) -> None:
        self.parts, self.may_read_early = parts, may_read_early
        widths = tuple(len(part.outputs.indices) for part in parts)
        self.shape = SiteShape(widths, len(parts[0].inputs.indices), gate, is_embedding)
        self._run = ops.matmuls.lora(self.shape)

    def __call__(self, x: torch.Tensor, y: torch.Tensor, adapting: Adapting) -> torch.Tensor:
        return self._run(x, y, adapting.slots.sites[self], adapting.tiles)


class AdapterSlots:
    def __init__(self, ops: Ops, sites: Sequence[AdapterSite], count: int, max_rank: int) -> None:
        self._target, self.count, self.max_rank = ops.target, count, max_rank
        capacity = sum(room(site.shape.inputs, width, max_rank) for site in sites for width in site.shape.widths)
        try:
            self._data = torch.empty(count, capacity, dtype=ops.target.dtype, device=ops.target.device)
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
                raise
            raise ConfigError(
                f"out of memory: adapter_slots ({count}) at max_adapter_rank ({max_rank}) need "
                f"{count * capacity * ops.target.dtype.itemsize / 2**30:.1f} GiB beside the model. Lower one of them"
            ) from None
        empty = pack([[]] * len(sites), ops.target.dtype, pinned=False).table
        self._table = empty[:, None].repeat(1, count, 1, 1).to(ops.target.device)
        self.sites = {
            site: Site(self._data, table, *site.shape[:2], max_rank, site.shape.gate, site.may_read_early)
            for site, table in zip(sites, self._table, strict=True)
        }
        self.modules = {part.name: (part.outputs.length, part.inputs.length) for site in sites for part in site.parts}

    def prepare(self, adapter: Adapter, base_rows: BaseRows) -> Packed:
        """This rank's part, in host memory. It may run on any thread."""
        loras = adapter.loras
        sites = [
            [_part(loras[part.name], part, base_rows) if part.name in loras else None for part in site.parts]
            for site in self.sites
        ]
        packed = pack(sites, self._target.dtype, pinned=self._target.device.type == "cuda")
        if not packed.data.isfinite().all():
            raise CheckpointError(f"its values are too large for {self._target.dtype}, or DoRA meets a row of zeros")
        return packed

    def install(self, slot: int, adapter: Packed) -> None:
        """In the order of the steps, so those before it still find what the slot had."""
        self._data[slot, : len(adapter.data)].copy_(adapter.data, non_blocking=True)
        self._table[:, slot] = adapter.table.to(self._target.device, non_blocking=True)


def _part(lora: Lora, source: Source, base_rows: BaseRows) -> Part:
    outputs, inputs, gains = source.outputs.indices, source.inputs.indices, None
    down, up = lora.down[:, inputs], lora.up[outputs]
    ordered, places = inputs.sort(stable=True)
    down[:, places[1:][ordered.diff() == 0]] = 0  # padding repeats an input, which must count once
    if lora.magnitudes is not None:
        merged = base_rows(source.name, source.outputs, source.inputs.length).addmm_(up, lora.down)
        gains = lora.magnitudes[outputs] / merged.norm(dim=1)
    return Part(down, up, gains)
