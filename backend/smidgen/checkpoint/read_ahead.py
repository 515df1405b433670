"""Reading ahead: many small tensors reach the device in one copy, while the ones before them are packed.

A large model has tens of thousands of experts' tensors. Copied and checked one by one, they take several times as long.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch

Named = dict[str, torch.Tensor]
Check = Callable[[torch.Tensor], bool]

_BATCH_BYTES = 2**26
MOST_BYTES = 2**24  # of a tensor. A larger one gains nothing, and would be held three times


class _Copy(NamedTuple):
    """Of tensors of one dtype, end to end."""

    stored: Named
    joined: Future[torch.Tensor | None]

    def parts(self) -> Named:
        joined = self.joined.result()
        if joined is None:
            return {}
        parts = joined.split([tensor.numel() for tensor in self.stored.values()])
        return {name: part.view(tensor.shape) for (name, tensor), part in zip(self.stored.items(), parts, strict=True)}


class _Batch(NamedTuple):
    groups: int
    copies: list[_Copy]

    def for_each_group(self) -> list[Named]:
        on_device = {name: part for copy in self.copies for name, part in copy.parts().items()}
        return [on_device] * self.groups


def read_ahead(groups: Iterable[Named], device: torch.device, is_sound: Check) -> Iterator[Named]:
    """For each group, copies on the device of its whole batch. It leaves out any that may not be sound."""
    device = torch.empty(0, device=device).device  # with its index, since another thread has another current device
    with ThreadPoolExecutor(1, "read-ahead") as reader:

        def begin(dtype: torch.dtype, tensors: Named) -> _Copy:
            as_bytes = [tensor.view(-1).view(torch.uint8) for tensor in tensors.values()]  # float8 has no cat
            return _Copy(tensors, reader.submit(_joined, as_bytes, dtype, device, is_sound))

        before = _Batch(0, [])
        for batch in _batches(groups):
            begun = _Batch(len(batch), [begin(*alike) for alike in _by_dtype(batch).items()])
            yield from before.for_each_group()
            before = begun
        yield from before.for_each_group()


def _batches(groups: Iterable[Named]) -> Iterator[list[Named]]:
    batch: list[Named] = []
    nbytes = 0
    for group in groups:
        group_bytes = sum(tensor.nbytes for tensor in group.values())
        if batch and nbytes + group_bytes > _BATCH_BYTES:
            yield batch
            batch = []
            nbytes = 0
        batch.append(group)
        nbytes += group_bytes
    yield batch


def _by_dtype(batch: list[Named]) -> dict[torch.dtype, Named]:
    by_dtype: defaultdict[torch.dtype, Named] = defaultdict(dict)
    for group in batch:
        for name, tensor in group.items():
            by_dtype[tensor.dtype][name] = tensor
    return by_dtype


def _joined(
    parts: list[torch.Tensor], dtype: torch.dtype, device: torch.device, is_sound: Check
) -> torch.Tensor | None:
    on_host = torch.empty(sum(map(len, parts)), dtype=torch.uint8, pin_memory=device.type == "cuda")
    torch.cat(parts, out=on_host)
    joined = on_host.to(device).view(dtype)
    return joined if is_sound(joined) else None
