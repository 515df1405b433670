"""Adapters' tensors for the vision tower. They stay on the host, and visit the device while an image is encoded."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from smidgen.checkpoint.adapters.reader import read_tower_loras
from smidgen.contracts.messages import LoadAdapter
from smidgen.contracts.step import NO_ADAPTER, Step
from smidgen.errors import CheckpointError
from smidgen.model.vision.spec import plain_name
from smidgen.weights.lora import Lora


class TowerAdapter(NamedTuple):
    adapter_id: int
    loras: dict[nn.Linear, Lora]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for linear, lora in self.loras.items():
                hooks.enter_context(linear.register_forward_hook(partial(_adapted, lora)))
            yield


def _adapted(lora: Lora, linear: nn.Linear, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    down, up = (matrix.to(output.device) for matrix in (lora.down, lora.up))
    output = output + F.linear(F.linear(inputs[0], down.to(output.dtype)), up.to(output.dtype))
    if lora.magnitudes is None:
        return output
    scales = lora.magnitudes.to(output.device) / (linear.weight + up @ down).norm(dim=1)
    bias = 0 if linear.bias is None else linear.bias
    return (output - bias) * scales.to(output.dtype) + bias


class TowerAdapters:
    """An adapter whose tensors for the tower cannot be applied still serves text."""

    def __init__(self, tower: nn.Module) -> None:
        self._linears = {plain_name(name): each for name, each in tower.named_modules() if isinstance(each, nn.Linear)}
        self._by_id: dict[int, TowerAdapter] = {}
        self._by_slot: dict[int, TowerAdapter | None] = {}
        self._slot_of_row: dict[int, int] = {}
        self.refusals: dict[int, str] = {}  # of images, by adapter

    def load(self, message: LoadAdapter) -> int:
        """Returns the bytes that it holds."""
        try:
            parts = [read_tower_loras(files, self._shape_of) for files in message.parts]
            if message.merge and any(parts):
                raise CheckpointError("adapters that change the vision tower cannot be merged for images")
        except CheckpointError as error:
            self.refusals[message.adapter_id] = str(error)
            return 0
        loras = {self._linears[plain_name(name)]: lora for name, lora in parts[0].items()}
        if loras:
            self._by_id[message.adapter_id] = TowerAdapter(message.adapter_id, loras)
        return sum(lora.down.nbytes + lora.up.nbytes for lora in loras.values())

    def drop(self, adapter_id: int) -> None:
        self._by_id.pop(adapter_id, None)
        self.refusals.pop(adapter_id, None)

    def begin(self, step: Step) -> None:
        for slot, adapter_id in step.installed_adapters:
            self._by_slot[slot] = self._by_id.get(adapter_id)
        for admission in step.admitted:
            self._slot_of_row[admission.row] = admission.adapter_slot

    def of_row(self, row: int) -> TowerAdapter | None:
        return self._by_slot.get(self._slot_of_row.get(row, NO_ADAPTER))

    def _shape_of(self, module: str) -> tuple[int, int] | None:
        linear = self._linears.get(plain_name(module))
        return (linear.out_features, linear.in_features) if linear else None
