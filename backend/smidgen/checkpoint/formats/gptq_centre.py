"""The test that tells GPTQ's two formats apart, from a sample of all layers that is the same on every rank.

A model's weights average 0. Zero points that are read in the wrong format move every weight by one step.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from smidgen.checkpoint.formats.bit_fields import unpack_fields, words_for
from smidgen.checkpoint.formats.gptq_zeros import WORD_OFFSETS, StoredZeros
from smidgen.checkpoint.formats.groups import check_groups, likely_group_size
from smidgen.checkpoint.tensors import FLOATS, INDICES, Tensors
from smidgen.weights import consecutive_groups

_MODULES = 64
_OUTPUTS = 1024  # of each module
_BLOCKS = 8  # of its inputs
_BLOCK = 32  # so many inputs fill whole words at any bits
_LEAST_LOG_ODDS = 7
_LEAST_VARIANCE = 1e-3


class Sample(NamedTuple):
    module: str
    codes: torch.Tensor  # [inputs, outputs]
    groups: torch.Tensor  # [inputs]
    zeros: StoredZeros

    def means(self, zeros: torch.Tensor) -> torch.Tensor:
        """Of each output's weights, in steps, with the zero points read as `zeros`."""
        return (self.codes.float() - zeros[self.groups]).mean(0)


def samples(tensors: Tensors) -> Iterator[Sample]:
    modules = sorted(name.removesuffix(".qzeros") for name in tensors.names if name.endswith(".qzeros"))
    for place in _spread(len(modules), _MODULES):
        if sample := _sample(tensors, modules[place]):
            yield sample


def other_is_centred(readings: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    """Each pair is a sample's `means`: in the format that the settings state, and in the other."""
    precision = stated_sum = other_sum = 0.0
    for stated, other in readings:
        weight = len(stated) / max(float(stated.var(correction=0)), _LEAST_VARIANCE)
        precision += weight
        stated_sum += weight * float(stated.mean())
        other_sum += weight * float(other.mean())
    if not precision:
        return False
    stated_mean = stated_sum / precision
    other_mean = other_sum / precision
    log_odds = precision * (stated_mean**2 - other_mean**2) / 2
    # Among millions of weights any difference is beyond chance, so a mean near halfway is left to the settings.
    return log_odds > _LEAST_LOG_ODDS and abs(other_mean) < abs(stated_mean) / 2


def _sample(tensors: Tensors, module: str) -> Sample | None:
    """None if its tensors do not fit each other, which is refused when it is read."""
    count, outputs = tensors.checked_shape(f"{module}.scales", (None, None), FLOATS)
    rows = tensors.checked_shape(f"{module}.qweight", (None, None), [torch.int32])[0]
    bits = next(
        (bits for bits in WORD_OFFSETS if tensors.shape(f"{module}.qzeros") == (count, words_for(outputs, bits))), None
    )
    if bits is None or rows < bits:
        return None
    inputs = rows * 32 // bits
    groups = consecutive_groups(inputs, likely_group_size(inputs, count, None))
    name = f"{module}.g_idx"
    if name in tensors:
        stored = tensors.read_on_cpu(name, (None,), INDICES)
        if stored.any():
            groups = check_groups(tensors, name, stored, count)
    blocks = _spread(min(inputs, len(groups)) // _BLOCK, _BLOCKS)
    if not blocks or groups.max() >= count:
        return None
    kept = min(outputs, _OUTPUTS)
    cut = [[slice(block * bits, (block + 1) * bits) for block in blocks], [slice(kept)]]
    words = tensors.read(f"{module}.qweight", (rows, outputs), [torch.int32], cut)
    zero_words = tensors.read(
        f"{module}.qzeros", (None, None), [torch.int32], [[slice(None)], [slice(words_for(kept, bits))]]
    )
    return Sample(
        module,
        codes=unpack_fields(words.T, bits, len(blocks) * _BLOCK).T,
        groups=torch.cat([groups[block * _BLOCK :][:_BLOCK] for block in blocks]).long().to(words.device),
        zeros=StoredZeros(zero_words, bits, kept),
    )


def _spread(length: int, most: int) -> list[int]:
    count = min(length, most)
    return [number * length // count for number in range(count)]
