"""A folder's tensors by name, each checked as it is read."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, KeysView, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from smidgen.checkpoint.pickled import PickledFile
from smidgen.checkpoint.read_ahead import MOST_BYTES, read_ahead
from smidgen.errors import CheckpointError
from smidgen.files.model_folder import PICKLED_HEAD, refuse_lfs_pointer, weight_files

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INDICES = (torch.int32, torch.int64)
HEADERS_ONLY = torch.device("meta")  # as the device of a checkpoint whose values are not read, and may be absent
_MOST_CHECKED_ON_HOST = 2**15  # bytes; for these, that is quicker than waiting for the device
_READ_AHEAD = (*FLOATS, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8, torch.int8, torch.int32)
_DTYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64,
    "U16": torch.uint16, "U32": torch.uint32, "U64": torch.uint64,
    "F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
}  # fmt: skip

Shape = tuple[int | None, ...]  # None allows any length
Cut = Sequence[Sequence[slice]]  # for each of the first dimensions, the parts to read


def _open(path: Path, device: torch.device) -> Any:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing")
    try:
        path.open("rb").close()  # safetensors reports any file that it cannot open as absent
        if path.name == PICKLED_HEAD:
            return PickledFile(path, _DTYPES)
        # For torch the mapping is writable, which a machine with less memory than the file may refuse.
        return safe_open(path, "np" if device == HEADERS_ONLY else "pt")
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from None
    except SafetensorError as error:
        refuse_lfs_pointer(path)
        raise CheckpointError(
            f"{path} is not a whole safetensors file ({error}). It may be cut short: fetch it again"
        ) from None


def is_finite(tensor: torch.Tensor) -> bool:
    if tensor.dtype == torch.float8_e4m3fn:  # it has no reductions of its own; its NaNs are 0x7f and 0xff
        return tensor.view(torch.int8).max().item() != 0x7F and tensor.view(torch.uint8).max().item() != 0xFF
    if tensor.dtype == torch.float8_e8m0fnu:
        return bool(tensor.view(torch.uint8).max() != 0xFF)
    return not tensor.is_floating_point() or all(math.isfinite(end.item()) for end in tensor.aminmax())


def _cut(mapped: torch.Tensor, cut: Cut) -> torch.Tensor:
    part = mapped
    for dimension, slices in enumerate(cut):
        pieces = [part[(*[slice(None)] * dimension, each)] for each in slices]
        if len(pieces) == 1:
            part = pieces[0]
        elif mapped.itemsize == 1:  # float8 has no cat
            part = torch.cat([piece.view(torch.uint8) for piece in pieces], dimension).view(mapped.dtype)
        else:
            part = torch.cat(pieces, dimension)
    return part


def _copy(part: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy even on the CPU: a mapped file that is replaced while we serve would change the weights."""
    return part.to(device, copy=True).contiguous()


class Tensors:
    def __init__(self, folder: Path, device: torch.device, paths: list[Path] | None = None) -> None:
        self.folder = folder
        self.device = device
        self._files: dict[str, Any] = {}
        self.paths = weight_files(folder) if paths is None else paths
        for path in self.paths:
            file = _open(path, device)
            if repeated := self._files.keys() & file.keys():
                raise CheckpointError(f"{folder}: tensor {min(repeated)} is in {path.name} and in another shard")
            self._files.update(dict.fromkeys(file.keys(), file))
        self.unread = set(self._files)
        self._ahead: dict[str, torch.Tensor] = {}  # on the device, and finite

    def __contains__(self, name: str) -> bool:
        return name in self._files

    @property
    def names(self) -> KeysView[str]:
        return self._files.keys()

    def error(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.folder}: tensor {name} {problem}")

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._file(name).get_slice(name).get_shape())

    def checked_shape(self, name: str, shape: Shape, dtypes: Collection[torch.dtype]) -> tuple[int, ...]:
        """From the header alone. The tensor does not count as read."""
        found = self.shape(name)
        self._check(name, dtype=self.dtype(name), found=found, shape=shape, dtypes=dtypes)
        return found

    def dtype(self, name: str) -> torch.dtype:
        if (stored := self._file(name).get_slice(name).get_dtype()) not in _DTYPES:
            raise self.error(name, f"is {stored}, a type that no format that is served has")
        return _DTYPES[stored]

    def is_stored_as(self, name: str, *dtypes: str) -> bool:
        """`dtypes` are the names in a safetensors header, such as I8."""
        return name in self._files and self._files[name].get_slice(name).get_dtype() in dtypes

    def first_stored(self, module: str, parts: Sequence[str]) -> str:
        """The name of a tensor that has several spellings. If none is stored, the first, to be reported as missing."""
        names = [f"{module}.{part}" for part in parts]
        return next((name for name in names if name in self), names[0])

    def skip(self, *names: str) -> None:
        """Counts as read those of `names` that there are."""
        self.unread.difference_update(names)

    def read(self, name: str, shape: Shape, dtypes: Collection[torch.dtype] = FLOATS, cut: Cut = ()) -> torch.Tensor:
        """The tensor, on the device. `shape` is that of the whole."""
        ahead = self._ahead.get(name)
        if ahead is None:
            return self._read(name, shape, dtypes=dtypes, device=self.device, cut=cut)
        self.unread.discard(name)
        self._check(name, dtype=ahead.dtype, found=ahead.shape, shape=shape, dtypes=dtypes)
        return _copy(_cut(ahead, cut), self.device)  # a view would keep its whole batch in memory

    def read_on_cpu(self, name: str, shape: Shape, dtypes: Collection[torch.dtype] = FLOATS) -> torch.Tensor:
        return self._read(name, shape, dtypes, torch.device("cpu"))

    def read_number(self, name: str, dtypes: Collection[torch.dtype] = FLOATS) -> float:
        """Writers give a lone number the shape [], [1] or [1, 1]."""
        shape = self.shape(name)
        return self.read_on_cpu(name, shape if math.prod(shape) == 1 else (1,), dtypes).item()

    def reading_ahead(self, groups: Iterable[Iterable[str]]) -> Iterator[None]:
        """It yields once for each group of modules, which are quick to read until it is resumed."""
        try:
            for ahead in read_ahead(map(self._tensors_of, groups), self.device, is_finite):
                self._ahead = ahead
                yield
        finally:
            self._ahead = {}

    def size_in_bytes(self, name: str) -> int:
        return math.prod(self.shape(name)) * self.dtype(name).itemsize

    def read_bytes(self, name: str, rows: int = 1, cut: Cut = ()) -> torch.Tensor:
        """In that many rows and on the device, for a tensor whose type is only a container."""
        return _copy(_cut(self._mapped(name).flatten().view(torch.uint8).view(rows, -1), cut), self.device)

    def _file(self, name: str) -> Any:
        if name not in self._files:
            raise self.error(name, f"is missing{self._beside(name)}")
        return self._files[name]

    def _beside(self, name: str) -> str:
        """What else the tensor's module has, which shows a reader a layout that we did not expect."""
        module = name.rpartition(".")[0] + "."
        parts = sorted(
            other.removeprefix(module) for other in self._files if other.startswith(module) and other != name
        )
        return f" (beside it: {', '.join(parts)})" if 0 < len(parts) <= 8 else ""

    @cached_property
    def _names_by_module(self) -> defaultdict[str, list[str]]:
        names = defaultdict(list)
        for name in self._files:
            names[name.rpartition(".")[0]].append(name)
        return names

    def _tensors_of(self, modules: Iterable[str]) -> dict[str, torch.Tensor]:
        """Those that can be read ahead. Whatever is wrong with the others is said when they are read."""
        tensors = {name: self._stored(name) for module in modules for name in self._names_by_module[module]}
        small = {name: tensor for name, tensor in tensors.items() if 0 < tensor.nbytes <= MOST_BYTES}
        return {name: tensor for name, tensor in small.items() if tensor.dtype in _READ_AHEAD}

    def _mapped(self, name: str) -> torch.Tensor:
        self.unread.discard(name)
        return self._stored(name)

    def _stored(self, name: str) -> torch.Tensor:
        try:
            tensor: torch.Tensor = self._file(name).get_tensor(name)
        except (SafetensorError, RuntimeError) as error:
            raise self.error(name, f"cannot be read: {error}") from None
        return tensor

    def _checked(self, name: str, shape: Shape, dtypes: Collection[torch.dtype]) -> torch.Tensor:
        tensor = self._mapped(name)
        self._check(name, dtype=tensor.dtype, found=tensor.shape, shape=shape, dtypes=dtypes)
        return tensor

    def _check(
        self, name: str, dtype: torch.dtype, found: Sequence[int], shape: Shape, dtypes: Collection[torch.dtype]
    ) -> None:
        if dtype not in dtypes:
            raise self.error(name, f"is {dtype}; expected {' or '.join(map(str, dtypes))}{self._beside(name)}")
        lengths_fit = all(want in (have, None) and have for want, have in zip(shape, found, strict=False))
        if len(found) != len(shape) or not lengths_fit:
            expected = ", ".join("any" if length is None else str(length) for length in shape)
            raise self.error(name, f"has shape {list(found)}; expected [{expected}] from config.json")

    def _read(
        self, name: str, shape: Shape, dtypes: Collection[torch.dtype], device: torch.device, cut: Cut = ()
    ) -> torch.Tensor:
        part = _cut(self._checked(name, shape, dtypes), cut)
        tensor = _copy(part, device)
        if not is_finite(part if part.nbytes <= _MOST_CHECKED_ON_HOST else tensor):
            raise self.error(name, "holds NaN or infinity")
        return tensor
