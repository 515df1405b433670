"""Fills a vision tower from a checkpoint."""

import torch
from torch import nn

from smidgen.checkpoint import Axis, Checkpoint
from smidgen.checkpoint.tensors import FLOATS
from smidgen.errors import CheckpointError
from smidgen.model.vision.spec import VisionSpec, plain_name, tower_tensors
from smidgen.system.imports import large_imports

_BOUNDS = ("input_min", "input_max", "output_min", "output_max")  # of Gemma 4's clipped layers; they may be infinite


def load_tower(spec: VisionSpec, checkpoint: Checkpoint, dtype: torch.dtype) -> nn.Module:
    """On the checkpoint's device."""
    with large_imports():  # late, since they take seconds
        from smidgen.model.vision.towers import empty_tower

        tower = empty_tower(spec)
    stored_modules = {
        plain.rpartition(".")[0]: name.rpartition(".")[0] for plain, name in tower_tensors(checkpoint.tensors).items()
    }
    stored_names = tower_tensors(checkpoint.tensors)
    state = {}
    for name, empty in tower.state_dict().items():
        module, _, part = name.rpartition(".")
        plain = plain_name(name)
        stored_module = stored_modules.get(plain.rpartition(".")[0])
        if stored_module and part == "weight" and isinstance(tower.get_submodule(module), nn.Linear):
            tensor = _matrix(checkpoint, stored_module, *empty.shape)
        elif plain not in stored_names:
            raise CheckpointError(f"its vision tower lacks the tensor {plain}")
        elif part in _BOUNDS:
            tensor = _bound(checkpoint, stored_names[plain])
        else:
            tensor = checkpoint.tensors.read(stored_names[plain], tuple(empty.shape))
        state[name] = tensor.to(dtype).contiguous()
    tower.load_state_dict(state, assign=True)
    return tower.to(checkpoint.tensors.device)  # with the tables that it computes


def _matrix(checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> torch.Tensor:
    """In any of the formats."""
    if checkpoint.input_scales(module, inputs) is not None:
        raise CheckpointError(f"{module} of its vision tower has scales for its inputs, which are not supported there")
    return checkpoint.stored_weight(module, Axis(outputs), Axis(inputs)).dequantize()


def _bound(checkpoint: Checkpoint, name: str) -> torch.Tensor:
    tensors = checkpoint.tensors
    tensors.checked_shape(name, (), FLOATS)
    return tensors.read_bytes(name).view(tensors.dtype(name)).view(())
