"""A model folder, read as the config's `quantization` asks."""

from pathlib import Path
from typing import Any

import torch

from smidgen.checkpoint.gptq import GptqReader, GptqSettings
from smidgen.checkpoint.json_fields import parse_json
from smidgen.checkpoint.tensors import Tensors
from smidgen.errors import CheckpointError, ConfigError
from smidgen.model_files import read_json
from smidgen.weights import DenseWeight, IntWeight, Weight

LOAD_TIME_BITS = {"int8": 8, "int4": 4}
# Old uploads carry these, which follow from config.json and from the other tensors.
DERIVED_TENSORS = (
    "rotary_emb.inv_freq",
    "rotary_emb.cos_cached",
    "rotary_emb.sin_cached",
    "gptq_bits",
    "gptq_groupsize",
)


def _stated_settings(folder: Path) -> dict[Path, dict[str, Any]]:
    """The quantization settings by file. Either file may hold what the other leaves out."""
    config, own = folder / "config.json", folder / "quantize_config.json"
    found = {config: read_json(config).get("quantization_config"), own: own.exists() and read_json(own)}
    if not isinstance(found[config], dict | None):
        raise CheckpointError(f"{config}: quantization_config must be a JSON object")
    return {source: settings for source, settings in found.items() if isinstance(settings, dict) and settings}


class Checkpoint:
    def __init__(self, folder: Path, quantization: str, device: torch.device) -> None:
        self.tensors = Tensors(folder, device)
        self._gptq = self._find_gptq(folder)
        self._load_time_bits = LOAD_TIME_BITS.get(quantization)
        stored, allowed = ("gptq", ["gptq"]) if self._gptq else ("unquantized", list(LOAD_TIME_BITS))
        if quantization not in ("auto", *allowed):
            raise ConfigError(
                f"quantization is {quantization}, but {folder} is {stored}; allowed for it: auto, {', '.join(allowed)}"
            )
        self.quantization = quantization if self._load_time_bits else "gptq" if self._gptq else "none"

    def _find_gptq(self, folder: Path) -> GptqReader | None:
        stated = _stated_settings(folder)
        for source, settings in stated.items():
            if str(method := settings.get("quant_method", "gptq")).lower() != "gptq":
                raise CheckpointError(
                    f"{source}: quant_method is {method!r}; this release reads gptq and unquantized models"
                )
        merged = GptqSettings.merge({source: parse_json(GptqSettings, each, source) for source, each in stated.items()})
        if any(name.endswith(".qweight") for name in self.tensors.unread):
            return GptqReader(self.tensors, merged)
        if stated:
            raise CheckpointError(f"{min(stated)} describes a quantized model, but no tensor is named *.qweight")
        return None

    def holds(self, module: str) -> bool:
        return f"{module}.weight" in self.tensors or bool(self._gptq and self._gptq.holds(module))

    def stored_weight(self, module: str, outputs: int, inputs: int) -> Weight:
        if self._gptq and self._gptq.holds(module):
            return self._gptq.read(module, outputs, inputs)
        return DenseWeight(self.tensors.read(f"{module}.weight", (outputs, inputs)))

    def layer_weight(self, module: str, outputs: int, inputs: int) -> Weight:
        """Like `stored_weight`, but quantized if that was asked for."""
        weight = self.stored_weight(module, outputs, inputs)
        if self._load_time_bits and isinstance(weight, DenseWeight):
            return IntWeight.quantize(weight.values, self._load_time_bits)
        return weight

    def bias(self, module: str, outputs: int, required: bool) -> torch.Tensor | None:
        if not required and f"{module}.bias" not in self.tensors:
            return None
        bias = self.tensors.read(f"{module}.bias", (outputs,))
        return bias if bias.any() else None  # AutoGPTQ saves zeros for layers that have none

    def require_all_read(self) -> None:
        """A tensor that nothing used is a part of the model that we would leave out."""
        if unused := sorted(name for name in self.tensors.unread if not name.endswith(DERIVED_TENSORS)):
            others = f", nor do {len(unused) - 1} more" if len(unused) > 1 else ""
            raise self.tensors.error(unused[0], f"has no place in the model that config.json describes{others}")
