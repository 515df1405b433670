"""GPTQ. The tensors decide the bits and the groups; the settings are only checked against them."""

import logging
from collections import ChainMap
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import AliasChoices, BaseModel, Field

from smidgen.checkpoint.tensors import Tensors
from smidgen.errors import CheckpointError
from smidgen.weights import IntWeight, unpack_codes

log = logging.getLogger(__name__)


class GptqSettings(BaseModel):
    bits: int | None = None
    group_size: int | None = None
    desc_act: bool | None = None
    sym: bool | None = None
    checkpoint_format: Literal["gptq", "gptq_v2"] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    is_marlin_format: Literal[False, None] = None
    dynamic: dict[str, Any] | None = None  # with it, modules may differ from the settings above
    meta: dict[str, Any] | None = None

    @classmethod
    def merge(cls, by_file: dict[Path, "GptqSettings"]) -> "GptqSettings":
        """The first file that gives a key decides it. No tensor shows the format, so on that they must agree."""
        given = {source: each.model_dump(exclude_unset=True, exclude_none=True) for source, each in by_file.items()}
        formats = {source: keys["checkpoint_format"] for source, keys in given.items() if "checkpoint_format" in keys}
        if len(set(formats.values())) > 1:
            claims = " and ".join(f"{value} in {source}" for source, value in formats.items())
            raise CheckpointError(f"checkpoint_format is {claims}; correct the one that is wrong")
        return cls(**ChainMap(*given.values()))


class GptqReader:
    def __init__(self, tensors: Tensors, settings: GptqSettings) -> None:
        self._tensors, self._settings = tensors, settings
        self._warned: set[str] = set()

    def holds(self, module: str) -> bool:
        return f"{module}.qweight" in self._tensors

    def read(self, module: str, outputs: int, inputs: int) -> IntWeight:
        tensors = self._tensors
        words = tensors.read(f"{module}.qweight", (None, outputs), [torch.int32])
        bits = 32 * len(words) // inputs
        if bits not in (4, 8) or bits * inputs != 32 * len(words):
            raise tensors.error(
                f"{module}.qweight",
                f"has {len(words)} rows for {inputs} inputs, which makes {32 * len(words) / inputs:g} bits a weight; "
                "GPTQ is served at 4 and 8 bits",
            )
        self._warn_if_different("bits", self._settings.bits, bits, module)
        scales = tensors.read(f"{module}.scales", (None, outputs))
        zeros = self._zeros(module, len(scales), outputs, bits)
        groups = self._groups(module, len(scales), inputs)
        return IntWeight(words.T.contiguous().view(torch.uint8), scales.T.contiguous(), zeros, groups, bits)

    def _groups(self, module: str, count: int, inputs: int) -> torch.Tensor:
        name, stated = f"{module}.g_idx", self._settings.group_size
        stated_size = inputs if stated == -1 else stated and min(stated, inputs)
        if name in self._tensors:
            groups = self._tensors.read(name, (inputs,), [torch.int32, torch.int64]).cpu().long()
        elif self._settings.desc_act and count > 1:
            raise self._tensors.error(name, "is missing, and desc_act says that the groups are not consecutive")
        elif stated_size and -(-inputs // stated_size) == count:
            groups = torch.arange(inputs) // stated_size
        elif inputs % count == 0:
            groups = torch.arange(inputs) // (inputs // count)
        else:
            raise self._tensors.error(name, f"is missing, and group_size {stated} does not give {count} groups")
        if groups.min() != 0 or groups.max() != count - 1:
            raise self._tensors.error(
                name, f"names groups {int(groups.min())} to {int(groups.max())}; the scales have 0 to {count - 1}"
            )
        if (size := int(groups.bincount().max())) != stated_size:
            self._warn_if_different("group_size", stated, -1 if count == 1 else size, module)
        return groups

    def _zeros(self, module: str, groups: int, outputs: int, bits: int) -> torch.Tensor:
        name, settings = f"{module}.qzeros", self._settings
        words = self._tensors.read(name, (groups, -(-outputs * bits // 32)), [torch.int32])
        if settings.checkpoint_format == "gptq":
            # v1 stores zero - 1. Where that underflows, GPTQModel borrows from the next field, which adding to whole
            # words undoes. AutoGPTQ fills all the higher fields with ones instead, and their values are lost.
            writer_borrows = "gptqmodel" in str((settings.meta or {}).get("quantizer")).lower()
            if not writer_borrows and (words >> 32 - 2 * bits == -1).any():
                raise self._tensors.error(
                    name,
                    "lost zero points when it was written: AutoGPTQ overwrites those beside a zero point of 0. "
                    "Quantize the model again with GPTQModel, or with sym=True",
                )
            words = words + (0x11111111 if bits == 4 else 0x01010101)
        zeros = unpack_codes(words.view(torch.uint8), bits, outputs)
        # Symmetric zero points all lie at the midpoint. All alike elsewhere, they have a wrong offset.
        lowest, highest, midpoint = int(zeros.min()), int(zeros.max()), 2 ** (bits - 1)
        if lowest == highest != midpoint and settings.sym is not False:
            raise self._tensors.error(
                name,
                f"gives the zero point {lowest} throughout when read as {settings.checkpoint_format}, but symmetric "
                f"weights have {midpoint}. Either checkpoint_format is wrong, or the writer stored them wrongly",
            )
        if settings.sym:
            self._warn_if_different("sym", True, lowest == highest, module)
        return zeros.T.contiguous()

    def _warn_if_different(self, key: str, stated: int | None, found: int, module: str) -> None:
        if stated not in (None, found) and not self._settings.dynamic and key not in self._warned:
            self._warned.add(key)
            log.warning(
                "The settings say %s %s, but the tensors of %s have %s. Using theirs.", key, stated, module, found
            )
