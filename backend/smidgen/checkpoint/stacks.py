"""Stacked experts: each tensor of a stack, such as `experts.gate_up_proj`, has a first dimension for the experts.

gpt-oss's stacks, which alone have biases, differ in two ways. The outputs of gate and up alternate, and each matrix
has its inputs first, unless it is in the blocks of `quant_method: mxfp4`.
Qwen3-VL's uploads have their inputs first too.
"""

import math
import re
from collections.abc import Iterable

import torch

from smidgen.checkpoint.slices import Axis
from smidgen.checkpoint.tensors import Tensors
from smidgen.errors import CheckpointError

_STACK = re.compile(r".*\.experts\.(gate_up|down)_proj")


def stack_names(tensor_names: Iterable[str]) -> set[str]:
    return {found[0] for found in map(_STACK.match, tensor_names) if found}


def _is_as_in_gpt_oss(tensors: Tensors, stack: str) -> bool:
    return f"{stack}_bias" in tensors


def _has_inputs_first(tensors: Tensors, stack: str) -> bool:
    if _is_as_in_gpt_oss(tensors, stack):
        return f"{stack}_blocks" not in tensors
    holder = stack.rpartition(".")[0]
    names = (f"{holder}.gate_up_proj", f"{holder}.down_proj")
    shapes = [tensors.shape(name) for name in names if name in tensors]
    match shapes:
        case [(_, hidden, both_widths), (_, width, outputs)]:
            return (hidden, both_widths) == (outputs, 2 * width)  # which cannot hold the other way round
    return False


def stored_outputs(tensors: Tensors, stack: str, outputs: Axis) -> Axis:
    """Where the stack has these outputs, which count all of gate's before up's."""
    if not (stack.endswith("gate_up_proj") and _is_as_in_gpt_oss(tensors, stack)):
        return outputs
    width = outputs.length // 2
    return Axis(outputs.length, 2 * (outputs.indices % width) + outputs.indices // width)


class ExpertTensors(Tensors):
    """One expert of a stack, as the tensors of an ordinary module with the stack's name. Any format can so read it.

    Where gate and up each have a number of their own, such as a global scale, `half` chooses between the two.
    """

    def __init__(self, whole: Tensors, stack: str, *, count: int = 1, index: int = 0, half: int = 0) -> None:
        vars(self).update(vars(whole))  # the same open files, and the same record of what was read
        self._whole = whole
        self._stack = stack
        self._count = count
        self._index = index
        self._half = half
        self._has_inputs_first = _has_inputs_first(whole, stack)

    @property
    def has_pairs(self) -> bool:
        """Whether `half` matters."""
        parts = ("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale", "input_scale")
        names = (f"{self._stack}.{part}" for part in parts)
        return any(name in self and self._is_pair(name) for name in names)

    def __contains__(self, name: str) -> bool:
        # Writers stack weight_shape in several ways, and it only repeats config.json.
        return self._stored_name(name) in self._whole and not name.endswith(".weight_shape")

    def shape(self, name: str) -> tuple[int, ...]:
        shape = self._whole.shape(self._stored_name(name))[len(self._place(name)) :]
        return shape[::-1] if self._is_transposed(shape) else shape

    def dtype(self, name: str) -> torch.dtype:
        return self._whole.dtype(self._stored_name(name))

    def is_stored_as(self, name: str, *dtypes: str) -> bool:
        return self._whole.is_stored_as(self._stored_name(name), *dtypes)

    def skip(self, *names: str) -> None:
        self._whole.skip(*map(self._stored_name, names))

    def error(self, name: str, problem: str) -> CheckpointError:
        view = f"in expert {self._index}{', transposed' if self._has_inputs_first else ''}"
        return self._whole.error(self._stored_name(name), f"({view}) {problem}")

    def _mapped(self, name: str) -> torch.Tensor:
        tensor = self._whole._mapped(self._stored_name(name))[self._place(name)]
        return tensor.T if self._is_transposed(tensor.shape) else tensor

    def _is_transposed(self, shape: tuple[int, ...]) -> bool:
        return self._has_inputs_first and len(shape) == 2

    def _stored_name(self, name: str) -> str:
        """`weight_scale` is `gate_up_proj.weight_scale`, `gate_up_proj_weight_scale` or `gate_up_proj_scale`."""
        module, _, part = name.rpartition(".")
        if module != self._stack or name in self._whole:
            return name
        if part == "weight":
            return module
        spellings = (f"{module}_{part}", f"{module}_{part.removeprefix('weight_')}")
        missing = spellings[0] if _is_as_in_gpt_oss(self._whole, module) else name  # what an error will name
        return next((spelling for spelling in spellings if spelling in self._whole), missing)

    def _is_pair(self, name: str) -> bool:
        return self._stack.endswith("gate_up_proj") and self._whole.shape(self._stored_name(name)) == (self._count, 2)

    def _place(self, name: str) -> tuple[int, ...]:
        """This expert's index in the stored tensor."""
        stored = self._stored_name(name)
        shape = self._whole.shape(stored)
        if math.prod(shape) == 1:  # one number serves all
            return ()
        if shape[0] != self._count:
            expected = f"expected the {self._count} experts of config.json first"
            raise self._whole.error(stored, f"has shape {list(shape)}; {expected}")
        return (self._index, self._half) if self._is_pair(name) else (self._index,)
