"""A pytorch_model.bin, which is how most EAGLE-3 heads are published, read as a safetensors file is."""

import zipfile
from collections.abc import KeysView
from pathlib import Path
from typing import NamedTuple

import torch

from smidgen.errors import CheckpointError
from smidgen.files.model_folder import refuse_lfs_pointer


class _Header(NamedTuple):
    shape: torch.Size
    dtype: str

    def get_shape(self) -> torch.Size:
        return self.shape

    def get_dtype(self) -> str:
        return self.dtype


class PickledFile:
    """PyTorch's weights-only load runs no code of the file's."""

    def __init__(self, path: Path, dtypes: dict[str, torch.dtype]) -> None:
        """`dtypes` are by the names that safetensors gives them."""
        self._dtype_names = {dtype: name for name, dtype in dtypes.items()}
        try:
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except Exception as error:  # a damaged pickle can raise anything, and torch's text advises an unsafe load
            refuse_lfs_pointer(path)
            raise CheckpointError(f"{path} is damaged, or holds more than tensors ({type(error).__name__})") from None
        if not isinstance(tensors, dict) or not all(map(_is_named_tensor, tensors, tensors.values())):
            raise CheckpointError(f"{path} must hold only plain tensors, by name")
        self._tensors: dict[str, torch.Tensor] = tensors

    def keys(self) -> KeysView[str]:
        return self._tensors.keys()

    def get_slice(self, name: str) -> _Header:
        tensor = self._tensors[name]
        return _Header(tensor.shape, self._dtype_names.get(tensor.dtype, str(tensor.dtype)))

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._tensors[name].detach().contiguous()


def _is_named_tensor(name: object, tensor: object) -> bool:
    is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and tensor.is_cpu
    return isinstance(name, str) and is_dense
