"""A folder's tensors by name, each checked as it is read."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from smidgen.errors import CheckpointError
from smidgen.model_files import weight_files

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def _open(path: Path) -> Any:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing")
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        with path.open("rb") as file:
            is_pointer = file.read(23) == b"version https://git-lfs"
        advice = "It is a Git LFS pointer: run `git lfs pull`" if is_pointer else "It may be cut short: fetch it again"
        raise CheckpointError(f"{path} is not a whole safetensors file ({error}). {advice}") from None


class Tensors:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self.device = folder, device
        self._files: dict[str, Any] = {}
        for path in weight_files(folder):
            file = _open(path)
            if repeated := self._files.keys() & file.keys():
                raise CheckpointError(f"{folder}: tensor {min(repeated)} is in {path.name} and in another shard")
            self._files.update(dict.fromkeys(file.keys(), file))
        self.unread = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def error(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.folder}: tensor {name} {problem}")

    def read(self, name: str, shape: tuple[int | None, ...], dtypes: Collection[torch.dtype] = FLOATS) -> torch.Tensor:
        """The tensor, on the device. None in `shape` allows any length."""
        if name not in self._files:
            raise self.error(name, "is missing")
        self.unread.discard(name)
        tensor: torch.Tensor = self._files[name].get_tensor(name)
        if tensor.dtype not in dtypes:
            raise self.error(name, f"is {tensor.dtype}; expected {' or '.join(map(str, dtypes))}")
        lengths_fit = all(want in (have, None) and have for want, have in zip(shape, tensor.shape, strict=False))
        if tensor.dim() != len(shape) or not lengths_fit:
            expected = ", ".join("any" if length is None else str(length) for length in shape)
            raise self.error(name, f"has shape {list(tensor.shape)}; expected [{expected}] from config.json")
        # A copy even on the CPU: a mapped file that is replaced while we serve would change the weights.
        tensor = tensor.to(self.device, copy=True)
        if tensor.is_floating_point() and not torch.stack(tensor.aminmax()).isfinite().all():
            raise self.error(name, "holds NaN or infinity")
        return tensor
