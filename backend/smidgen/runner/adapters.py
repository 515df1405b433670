"""A rank's adapters: those in its host memory, and which of them each slot and each row has."""

from collections.abc import Sequence
from pathlib import Path

import torch

from smidgen.checkpoint import Axis, Checkpoint
from smidgen.checkpoint.adapters.merging import merge_adapters
from smidgen.checkpoint.adapters.reader import read_adapter
from smidgen.contracts.messages import LoadAdapter
from smidgen.contracts.step import NO_ADAPTER, Step
from smidgen.errors import CheckpointError
from smidgen.files.model_folder import fingerprints
from smidgen.model.decoder import Decoder
from smidgen.model.lora import AdapterSlots, LoraBatch
from smidgen.ops.lora import Packed, tiles_of
from smidgen.runner.images.adapters import TowerAdapters
from smidgen.runner.transfer import upload
from smidgen.weights import Adapter

COPY_TOLERANCE = 2**-7  # a writer may have held the model in another precision


class Adapters:
    def __init__(self, decoder: Decoder, slots: AdapterSlots, folder: Path, quantization: str) -> None:
        self.slots = slots
        self._decoder = decoder
        self._vocabulary = decoder.vocabulary_site
        self._folder = folder
        self._quantization = quantization
        self._fingerprints = fingerprints(folder)
        self.on_host: dict[int, Packed] = {}
        self.for_tower: TowerAdapters | None = None  # on the rank that has one
        self._changes_head: set[int] = set()  # slots
        self._slot_of_row: dict[int, int] = {}

    def load(self, message: LoadAdapter) -> int:
        """Puts it in host memory, and returns its bytes. It runs beside the steps, on another thread."""
        slots = self.slots
        embedding = self._vocabulary.embedding
        max_expert_rank = self._decoder.ops.target.max_expert_adapter_rank
        idle = self._decoder.spec.idle_names
        parts = [
            read_adapter(files, slots.modules, embedding, slots.max_rank, slots.experts, max_expert_rank, idle)
            for files in message.parts
        ]
        max_rank = max(slots.max_rank, max_expert_rank)  # each part is within its own limits
        adapter = merge_adapters(parts, message.merge, max_rank) if message.merge else parts[0]
        needs_base = any(part.copies for part in parts) or any(
            lora.magnitudes is not None for lora in adapter.loras.values()
        )
        if self._decoder.ops.target.device.type == "cuda":
            torch._C._host_emptyCache()  # torch would keep the pinned memory of dropped adapters, beyond the limit
        try:
            checkpoint = self._reopen() if needs_base else None
            for part in parts:
                self._check_copies(part, checkpoint)
            packed = slots.prepare(adapter, lambda *module: self._base_rows(checkpoint, *module))
        except CheckpointError as error:
            raise CheckpointError(f"adapter {' + '.join(files.name for files in message.parts)}: {error}") from None
        self.on_host[message.adapter_id] = packed
        of_tower = self.for_tower.load(message) if self.for_tower else 0
        # torch rounds pinned memory up to a power of two.
        return of_tower + (
            1 << (packed.data.nbytes - 1).bit_length() if packed.data.is_pinned() else packed.data.nbytes
        )

    def drop(self, adapter_id: int) -> None:
        """It may have been refused on this rank."""
        self.on_host.pop(adapter_id, None)
        if self.for_tower:
            self.for_tower.drop(adapter_id)

    def begin(self, step: Step) -> None:
        if self.for_tower:
            self.for_tower.begin(step)
        for slot, adapter_id in step.installed_adapters:
            packed = self.on_host[adapter_id]
            self.slots.install(slot, packed)
            self._changes_head.discard(slot)
            if packed.table[-1, 0, 0]:
                self._changes_head.add(slot)
        self._slot_of_row |= {admission.row: admission.adapter_slot for admission in step.admitted}

    def slots_of(self, step: Step) -> list[int] | None:
        """Each token's, unless none has an adapter."""
        slots = [self._slot_of_row[row] for row in step.rows]
        if max(slots) == NO_ADAPTER:
            return None
        return [slot for slot, count in zip(slots, step.counts, strict=True) for _ in range(count)]

    def for_layers(self, slots: Sequence[int]) -> LoraBatch:
        return LoraBatch(self.slots, upload(self._decoder.ops.target.device, tiles_of(slots))[0])

    def for_head(self, slots: Sequence[int]) -> LoraBatch | None:
        return None if self._changes_head.isdisjoint(slots) else self.for_layers(slots)

    def _reopen(self) -> Checkpoint:
        """The device has the model's weights only in its kernels' layout, so they are read again, on the CPU."""
        if fingerprints(self._folder) != self._fingerprints:
            raise CheckpointError(f"it needs the model's weights, and {self._folder} has changed since it was loaded")
        return Checkpoint(self._folder, self._quantization, torch.device("cpu"))

    def _base_rows(self, checkpoint: Checkpoint | None, name: str, outputs: Axis, inputs: int) -> torch.Tensor:
        assert checkpoint
        tables = (self._vocabulary.embedding, self._vocabulary.head)
        if name not in tables:
            read = checkpoint.stored_weight if name in self.slots.exact_modules else checkpoint.layer_weight
            return read(name, outputs, Axis(inputs)).dequantize()
        # Of two tied tables, only one may be stored.
        stored = next(each for each in (name, *tables) if checkpoint.holds(each))
        return checkpoint.stored_weight(stored, outputs, Axis(inputs)).dequantize()

    def _check_copies(self, adapter: Adapter, checkpoint: Checkpoint | None) -> None:
        spec = self._decoder.spec
        tokens = self._vocabulary.tokens
        for name, copy in adapter.copies.items():
            rows = Axis(spec.vocab_size, torch.arange(tokens.start, tokens.stop))
            own = self._base_rows(checkpoint, name, rows, spec.hidden_size)
            if not torch.allclose(copy[tokens.start : tokens.stop].float(), own, COPY_TOLERANCE, atol=1e-6):
                raise CheckpointError(f"it has a whole {name} that is not the model's own, and only LoRA is applied")
