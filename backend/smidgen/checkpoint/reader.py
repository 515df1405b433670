"""A model folder, read as the config's `quantization` asks."""

import copy
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

import torch

from smidgen.checkpoint.formats.detection import open_reader
from smidgen.checkpoint.slices import Axis, WeightSlice
from smidgen.checkpoint.stacks import ExpertTensors, stored_outputs
from smidgen.checkpoint.tensors import FLOATS, HEADERS_ONLY, INDICES, Tensors
from smidgen.checkpoint.zeroed import refuse_zeroed
from smidgen.errors import ConfigError
from smidgen.files.model_folder import PICKLED_HEAD
from smidgen.weights import DenseWeight, FloatWeight, IntWeight, Weight, WeightMetadata, concat

LOAD_TIME_SCHEMES: dict[str, Callable[[torch.Tensor], Weight]] = {
    "fp8": FloatWeight.to_fp8,
    "int8": partial(IntWeight.quantize, bits=8),
    "int4": partial(IntWeight.quantize, bits=4),
    "nf4": FloatWeight.to_nf4,
}
# Old uploads carry rope tables and attention masks, which follow from config.json.
LEFTOVER_BUFFER = re.compile(
    r"(^|\.)((original_)?inv_freq|cos_cached|sin_cached|position_ids|causal_mask|masked_bias|_extra_state"
    r"|(attn|attention|self_attention|transformer)\.bias)$"
)
# For rounding attention's operands. Of these, an FP8 cache reads the scales of keys and values.
CACHE_SCALE = re.compile(
    r"\.(([qkv]|kv|prob)_(scale|global_scale|zero_point)|[qkv]+_proj\.(output_(scale|zero_point)|[kv]_bias))$"
)


class Checkpoint:
    def __init__(self, folder: Path, quantization: str, device: torch.device) -> None:
        self.tensors = Tensors(folder, device)
        if device != HEADERS_ONLY:
            refuse_zeroed([path for path in self.tensors.paths if path.name != PICKLED_HEAD])
        self._reader = open_reader(self.tensors)
        stored = self._reader.name if self._reader else None
        allowed = self._reader.names if self._reader else list(LOAD_TIME_SCHEMES)
        if quantization not in ("auto", *allowed):
            raise ConfigError(
                f"quantization is {quantization}, but {folder} is {stored or 'unquantized'}; "
                f"allowed for it: auto, {', '.join(allowed)}"
            )
        self.is_stored_quantized = stored is not None
        self._quantize = None if stored else LOAD_TIME_SCHEMES.get(quantization)
        self.quantization = stored or (quantization if self._quantize else "none")

    def rounding_to(self, scheme: str | None) -> Self:
        """The same checkpoint, whose dense layer weights are quantized so, whatever its others are."""
        other = copy.copy(self)
        other._quantize = LOAD_TIME_SCHEMES[scheme] if scheme else None
        return other

    def holds(self, module: str) -> bool:
        """A module, or a stack of experts."""
        is_stored = any(name in self.tensors for name in (f"{module}.weight", f"{module}_packed", f"{module}_blocks"))
        return is_stored or bool(self._reader and self._reader.holds(module))

    def stored_weight(self, module: str, outputs: Axis, inputs: Axis) -> Weight:
        """The outputs and inputs that are wanted. Little else is read."""
        weight_slice = WeightSlice(outputs, inputs)
        return weight_slice.wanted(self._read(module, weight_slice))

    def layer_weight(self, module: str, outputs: Axis, inputs: Axis) -> Weight:
        """Like `stored_weight`, but quantized if that was asked for."""
        weight_slice = self._layer_slice(outputs, inputs)
        return self._layer_part(self._read(module, weight_slice), weight_slice, inputs)

    def stacked_layer_weights(
        self, name: str, count: int, outputs: Axis, inputs: Axis, wanted: range | None = None
    ) -> Iterator[Weight]:
        """The same, for each expert in the stack `name`, read when its turn comes. Gate's outputs must precede up's."""
        self.tensors.skip(f"{name}_shape", f"{name}.weight_shape")
        indices = wanted or range(count)
        return (self._expert_weight(name, outputs, inputs, count=count, index=index) for index in indices)

    def stacked_biases(self, name: str, count: int, outputs: Axis) -> torch.Tensor:
        """[count, outputs], in the order that `stacked_layer_weights` gives them."""
        biases = self.tensors.read(f"{name}_bias", (count, outputs.length))
        return biases[:, stored_outputs(self.tensors, name, outputs).indices]

    def stored_metadata(self, module: str, outputs: int, inputs: int) -> WeightMetadata:
        """Of `stored_weight`, from the headers."""
        if self._reader and self._reader.holds(module):
            return self._reader.metadata(module, outputs, inputs)
        return self.dense_metadata(f"{module}.weight", outputs, inputs)

    def stacked_metadata(self, name: str, count: int, outputs: int, inputs: int) -> WeightMetadata:
        """Of each expert in the stack `name`, as it is stored."""
        return self._over(ExpertTensors(self.tensors, name, count=count)).stored_metadata(name, outputs, inputs)

    def dense_metadata(self, name: str, *shape: int) -> WeightMetadata:
        self.tensors.checked_shape(name, shape, FLOATS)
        return WeightMetadata(inputs=shape[-1], dtype=self.tensors.dtype(name))

    def inputs_by_group(self, module: str, inputs: int) -> torch.Tensor:
        """The module's inputs, with those of each group side by side."""
        if self._reader:
            name = f"{module}.{self._reader.group_index}"
            if name in self.tensors:
                return self.tensors.read_on_cpu(name, (inputs,), INDICES).argsort(stable=True)
        return torch.arange(inputs)

    def input_scales(self, module: str, inputs: int) -> torch.Tensor | None:
        return self._reader.input_scales(module, inputs) if self._reader else None

    def _over(self, tensors: Tensors) -> Self:
        """The same checkpoint, for a view of its tensors."""
        other = copy.copy(self)
        other.tensors = tensors
        other._reader = self._reader and self._reader.over(tensors)
        return other

    def _expert_weight(self, name: str, outputs: Axis, inputs: Axis, *, count: int, index: int) -> Weight:
        gate, up = (ExpertTensors(self.tensors, name, count=count, index=index, half=half) for half in (0, 1))
        stored = partial(stored_outputs, self.tensors, name)
        if not gate.has_pairs:
            return self._over(gate).layer_weight(name, stored(outputs), inputs)
        rows = outputs.indices
        is_gate = rows < outputs.length // 2
        halves = [
            self._over(gate).layer_weight(name, stored(Axis(outputs.length, rows[is_gate])), inputs),
            self._over(up).layer_weight(name, stored(Axis(outputs.length, rows[~is_gate])), inputs),
        ]
        # Experts use no static input scale, so two of those must not keep the halves apart.
        whole = concat(
            [
                replace(half, input_scale="dynamic") if isinstance(half, FloatWeight) and half.input_scale else half
                for half in halves
            ]
        )
        assert whole
        return whole

    def _read(self, module: str, weight_slice: WeightSlice) -> Weight:
        if self._reader and self._reader.holds(module):
            return weight_slice.fit(self._reader.read(module, weight_slice))
        return DenseWeight(self.tensors.read(f"{module}.weight", weight_slice.shape, cut=weight_slice.cut()))

    def _layer_slice(self, outputs: Axis, inputs: Axis) -> WeightSlice:
        """Quantizing to FP8 takes a scale from each whole row, and every rank must find the same."""
        return WeightSlice(outputs, Axis(inputs.length) if self._quantize is LOAD_TIME_SCHEMES["fp8"] else inputs)

    def _layer_part(self, weight: Weight, weight_slice: WeightSlice, inputs: Axis) -> Weight:
        if self._quantize and isinstance(weight, DenseWeight):
            weight = self._quantize(weight.values)
        weight = weight_slice.wanted(weight)
        return weight if weight_slice.inputs is inputs or inputs.wanted is None else weight.take_in(inputs.wanted)

    def bias(self, module: str, outputs: int) -> torch.Tensor | None:
        bias = self.tensors.read(f"{module}.bias", (outputs,))
        return bias if bias.any() else None

    def ignore(self, prefix: str) -> None:
        """Leaves out, on purpose, every tensor whose name begins with `prefix`."""
        self.tensors.skip(*(name for name in self.tensors.unread if name.startswith(prefix)))

    def require_all_read(self, prefix: str = "") -> None:
        """A tensor that nothing used is a part of the model that we would leave out."""
        self.tensors.skip(*filter(CACHE_SCALE.search, self.tensors.unread))
        unread = [name for name in self.tensors.unread if name.startswith(prefix)]
        if unused := sorted(name for name in unread if not self._changes_nothing(name)):
            others = f", nor do {len(unused) - 1} more" if len(unused) > 1 else ""
            raise self.tensors.error(unused[0], f"has no place in the model that config.json describes{others}")

    def _changes_nothing(self, name: str) -> bool:
        if LEFTOVER_BUFFER.search(name):
            return True
        module, _, part = name.rpartition(".")
        # AutoGPTQ saves biases of 0 for layers that have none.
        is_bias = part == "bias" and self.holds(module)
        return is_bias and not self.tensors.read_on_cpu(name, (None,)).any()
