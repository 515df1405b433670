"""GPTQ. The tensors decide the bits and the groups; the settings are only checked against them."""

import os
from functools import cached_property
from pathlib import Path

import torch

from smidgen.checkpoint.formats.bit_fields import canonical_bits, canonical_codes, words_for
from smidgen.checkpoint.formats.format_reader import FormatReader, StatedSettings
from smidgen.checkpoint.formats.gptq_centre import other_is_centred, samples
from smidgen.checkpoint.formats.gptq_settings import GptqSettings, ModuleSettings
from smidgen.checkpoint.formats.gptq_zeros import (
    SUBTRACTS_3_BITS_BY_FIELD,
    USES_EACH_MODULES_WIDTH,
    WORD_OFFSETS,
    StoredZeros,
    relative_spread,
)
from smidgen.checkpoint.formats.groups import check_groups, find_group_size, likely_group_size
from smidgen.checkpoint.json_fields import parse_json
from smidgen.checkpoint.slices import WeightSlice
from smidgen.checkpoint.tensors import FLOATS, HEADERS_ONLY, INDICES, Tensors
from smidgen.weights import IntWeight, WeightMetadata, consecutive_groups

WIDTHS = (4, 8, 3, 2)
TGI_NAMES = {"bits": "gptq_bits", "group_size": "gptq_groupsize"}  # of its tensors; in capitals, of its variables

Claims = dict[str, dict[Path | str, int]]  # each setting's value by who states it, the one that counts most first


class GptqReader(FormatReader):
    name = "gptq"
    group_index = "g_idx"

    def __init__(self, tensors: Tensors, stated: StatedSettings) -> None:
        super().__init__(tensors, stated)
        by_file = {source: parse_json(GptqSettings, each, source) for source, each in stated.items()}
        self._settings = GptqSettings.merge(by_file)
        self._claims: Claims = {}
        for key in ModuleSettings.model_fields:
            values = {source: getattr(each, key) for source, each in by_file.items()}
            self._claims[key] = {source: value for source, value in values.items() if value is not None}
        for key, name in TGI_NAMES.items():
            if name in tensors and tensors.device != HEADERS_ONLY:
                self._claims[key][f"The tensor {name}"] = int(tensors.read_number(name, INDICES))
            variable = name.upper()
            if text := os.environ.get(variable):
                try:
                    self._claims[key][variable] = int(text)
                except ValueError:
                    self.say_once(variable, f"Ignoring {variable}: {text!r} is not a whole number.")

    def holds(self, module: str) -> bool:
        return f"{module}.qweight" in self.tensors or f"{module}.qzeros" in self.tensors

    def read(self, module: str, weight_slice: WeightSlice) -> IntWeight:
        tensors = self.tensors
        claims = self._claims_about(module)
        outputs, inputs = weight_slice.shape
        bits = self._bits(module, outputs, inputs)
        self._compare(claims, "bits", bits, module)
        scales = tensors.read(f"{module}.scales", (None, outputs))
        zero_words = tensors.read(f"{module}.qzeros", (len(scales), words_for(outputs, bits)), [torch.int32])
        zeros = self._zeros(module, StoredZeros(zero_words, bits, outputs), claims)
        groups = self._groups(module, len(scales), inputs, claims)
        shape = (words_for(inputs, bits), outputs)
        words = tensors.read(f"{module}.qweight", shape, [torch.int32], weight_slice.cut(bits, 32)[::-1])
        codes = canonical_codes(words.T, bits, weight_slice.inputs.count)
        return IntWeight(
            codes=codes,
            scales=scales.T.contiguous(),
            zeros=zeros.T.contiguous(),
            groups=groups,
            bits=canonical_bits(bits),
        )

    def metadata(self, module: str, outputs: int, inputs: int) -> WeightMetadata:
        tensors = self.tensors
        claims = self._claims_about(module)
        bits = self._bits(module, outputs, inputs)
        count = tensors.checked_shape(f"{module}.scales", (None, outputs), FLOATS)[0]
        tensors.checked_shape(f"{module}.qzeros", (count, words_for(outputs, bits)), [torch.int32])
        size = likely_group_size(inputs, count, next(iter(claims["group_size"].values()), None))
        dtype = tensors.dtype(f"{module}.scales")
        is_shuffled = any(claims["desc_act"].values())
        return WeightMetadata(
            inputs=inputs,
            dtype=dtype,
            coding="int",
            bits=canonical_bits(bits),
            group_size=size,
            is_shuffled=is_shuffled,
        )

    def _bits(self, module: str, outputs: int, inputs: int) -> int:
        rows = self.tensors.checked_shape(f"{module}.qweight", (None, outputs), [torch.int32])[0]
        bits = next((bits for bits in WIDTHS if words_for(inputs, bits) == rows), None)
        if bits is None:
            raise self.tensors.error(
                f"{module}.qweight",
                f"has {rows} rows for {inputs} inputs, which makes {32 * rows / inputs:g} bits a weight; "
                "GPTQ is served at 2, 3, 4 and 8 bits",
            )
        return bits

    def _claims_about(self, module: str) -> Claims:
        if (found := self._settings.override_of(module)) is None:
            return self._claims
        pattern, override = found
        if pattern.startswith("-:"):
            self.say_once(pattern, f"dynamic says that {pattern} is left out, but {module} is quantized. Using it.")
        given = override.model_dump(exclude_none=True)
        return self._claims | {key: {f"dynamic's {pattern}": value} for key, value in given.items()}

    def _compare(self, claims: Claims, key: str, found: int, module: str) -> None:
        for source, stated in claims[key].items():
            if stated != found:
                self.warn_of_setting(source, key, stated=stated, found=found, module=module)

    def _groups(self, module: str, count: int, inputs: int, claims: Claims) -> torch.Tensor:
        tensors = self.tensors
        name = f"{module}.g_idx"
        stored = tensors.read_on_cpu(name, (inputs,), INDICES) if name in tensors else None
        if stored is not None and stored.any():
            groups = check_groups(tensors, name, stored, count)
        elif count > 1 and any(claims["desc_act"].values()):
            state = "missing" if stored is None else "all 0"
            raise tensors.error(name, f"is {state}, and desc_act says that the groups are not consecutive")
        else:  # some writers leave it out, or fill it with 0, where the groups are consecutive
            size = find_group_size(
                tensors, name=f"{module}.scales", inputs=inputs, count=count, stated=claims["group_size"].values()
            )
            groups = consecutive_groups(inputs, size)
        size = -1 if count == 1 else int(groups.bincount().max())
        for source, stated in claims["group_size"].items():
            if size != (-1 if stated >= inputs else stated):
                self.warn_of_setting(source, "group_size", stated=stated, found=size, module=module)
        if not all(claims["desc_act"].values()) and (groups.diff() < 0).any():
            self._compare(claims, "desc_act", found=True, module=module)
        return groups

    def _zeros(self, module: str, stored: StoredZeros, claims: Claims) -> torch.Tensor:
        name = f"{module}.qzeros"
        version = self._settings.checkpoint_format
        midpoint = 2 ** (stored.bits - 1)
        zeros = self._as_stated(module, stored)
        lowest, highest = torch.stack(zeros.aminmax()).tolist()
        if lowest == highest == midpoint:
            return zeros
        # Symmetric zero points all lie at the midpoint. All alike elsewhere, they have a wrong offset.
        if lowest == highest and all(claims["sym"].values()):
            raise self.tensors.error(
                name,
                f"gives the zero point {lowest} throughout when read as {version}, but symmetric "
                f"weights have {midpoint}. Either checkpoint_format is wrong, or the writer stored them wrongly",
            )
        if version == "gptq":
            self._refuse_doubtful_v1(name, stored, zeros)
        if self._format_is_misnamed:
            other = "gptq_v2" if version == "gptq" else "gptq"
            raise self.tensors.error(
                name,
                f"and others give zero points that are off centre when read as {version}, and not as {other}. "
                f"If they were written as {other}, say so in checkpoint_format",
            )
        self._compare(claims, "sym", found=False, module=module)
        return zeros

    def _as_stated(self, module: str, stored: StoredZeros) -> torch.Tensor:
        return stored.as_v2() if self._settings.checkpoint_format == "gptq_v2" else self._v1_zeros(module, stored)

    def _v1_zeros(self, module: str, stored: StoredZeros) -> torch.Tensor:
        """Undoes what the version of GPTQModel that `meta.quantizer` names would have done."""
        writer = self._settings.gptqmodel_version
        bits = stored.bits
        if writer is None:
            return stored.as_v1()
        if writer < USES_EACH_MODULES_WIDTH and self._has_own_width(module, bits):
            bits = self._settings.bits or 0
        by_field = bits == 3 and writer >= SUBTRACTS_3_BITS_BY_FIELD
        if by_field and stored.bits == 3:
            return stored.as_v1()
        if by_field or bits not in WORD_OFFSETS:
            raise self.tensors.error(
                f"{module}.qzeros",
                f"has {stored.bits} bits in a model whose bits is {self._settings.bits}, and that version of GPTQModel "
                "stores such zero points wrongly. Quantize the model again with 7.3.2 or later",
            )
        return stored.with_offsets_of(bits)

    def _has_own_width(self, module: str, bits: int) -> bool:
        """Whether a module whose width differs from the model's was made so, or the setting is merely wrong."""
        found = self._settings.override_of(module)
        return bits != self._settings.bits and (bool(found and found[1].bits == bits) or len(self._widths) > 1)

    @cached_property
    def _widths(self) -> set[int]:
        """Those of all modules, from the files' headers."""
        shape = self.tensors.shape
        widths = set()
        for name in self.tensors.names:
            scales = name.removesuffix("qzeros") + "scales"
            if name.endswith(".qzeros") and scales in self.tensors:
                words, outputs = ((0, *shape(each))[-1] for each in (name, scales))
                widths.add(32 * words // max(outputs, 1))
        return widths

    @cached_property
    def _format_is_misnamed(self) -> bool:
        readings = []
        for sample in samples(self.tensors):
            stated = self._as_stated(sample.module, sample.zeros)
            other = sample.zeros.as_v2() if self._settings.checkpoint_format == "gptq" else sample.zeros.as_v1()
            readings.append((sample.means(stated), sample.means(other)))
        return other_is_centred(readings)

    def _refuse_doubtful_v1(self, name: str, stored: StoredZeros, zeros: torch.Tensor) -> None:
        """`meta` may be absent or stale, so the zero points must also look right."""
        faults = {3} if stored.bits == 3 else set()
        if len(self._widths) > 1 and self._settings.bits in WORD_OFFSETS:
            faults.add(self._settings.bits)
        readings = [stored.as_v1(), *map(stored.with_offsets_of, faults)] if faults else []
        if any(relative_spread(reading, zeros, stored.bits) < 2 / 3 for reading in readings):
            raise self.tensors.error(
                name,
                "does not give likely zero points. Some versions of GPTQModel store them wrongly at 3 bits or in a "
                "model of mixed widths; they are repaired if meta.quantizer names the version that wrote them",
            )
        if self._settings.gptqmodel_version is None and stored.were_overwritten():
            raise self.tensors.error(
                name,
                "lost zero points when it was written: AutoGPTQ overwrites those beside a zero point of 0. "
                "Quantize the model again with GPTQModel, or with sym=True",
            )
