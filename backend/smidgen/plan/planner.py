"""From a model's folder to its plan, and to what would make it fit."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from smidgen.checkpoint import HEADERS_ONLY, Checkpoint
from smidgen.config import ModelConfig
from smidgen.errors import ConfigError, SmidgenError
from smidgen.model.config_json import read_spec
from smidgen.model.sharding import Shard
from smidgen.model.spec import ModelSpec
from smidgen.plan.limits import step_limits_for, wanted_context
from smidgen.plan.machine import Machine
from smidgen.plan.outline import ModelOutline
from smidgen.plan.report import DEFAULT_FRACTION, Plan
from smidgen.plan.sizing import Sizing
from smidgen.plan.trades import described_trades, require_4_bit_layers, require_fit_device
from smidgen.step import PAGE_SIZE
from smidgen.weights import DenseWeight, IntWeight, Outline

_DEGREES = (*range(2, 9), 12, 16, 24, 32)  # that are tried as advice
_HIGHEST_FRACTION = {"cuda": 0.95, "cpu": 0.8}


def open_model(folder: Path, config: ModelConfig) -> tuple[ModelSpec, Checkpoint]:
    """The steps that a worker takes before it reads a weight, so its errors are theirs."""
    spec = read_spec(folder)
    wanted_context(config, spec)
    Shard.plan(spec, config.tensor_parallel, 0)
    step_limits_for(config, None)
    return spec, Checkpoint(folder, config.quantization, HEADERS_ONLY)


def outline_draft(folder: Path) -> ModelOutline:
    """A draft model is loaded as it is stored."""
    return ModelOutline(read_spec(folder), Checkpoint(folder, "auto", HEADERS_ONLY))


class Planner:
    def __init__(
        self,
        config: ModelConfig,
        machine: Machine,
        spec: ModelSpec,
        checkpoint: Checkpoint,
        draft: ModelOutline | None = None,
    ) -> None:
        if machine.gpus is not None and machine.gpus < config.tensor_parallel and not config.ray_address:
            ranks = config.tensor_parallel
            raise ConfigError(f"tensor_parallel is {ranks}, which needs {ranks} GPUs, but there are {machine.gpus}")
        self._config, self._machine, self._model = config, machine, ModelOutline(spec, checkpoint)
        self._draft, self.sizing = draft, Sizing(self._model, config, machine, draft)

    def unfit_trade(self) -> SmidgenError | None:
        """Why one that the config asks for cannot take effect. There is then no `plan`."""
        try:
            require_fit_device(self._config, self._model.spec, self._machine)
            require_4_bit_layers(self._config, self._model)
            if self._config.kv_cache_dtype == "fp8":
                self._model.check_cache_scales()
        except SmidgenError as error:
            return error
        return None

    def plan(self, device_share: float = 1) -> Plan:
        sizing, card, fraction = self.sizing, self._machine.card, self._fraction(device_share)
        outcome = sizing.pages(fraction)
        pages, problem = (outcome, None) if isinstance(outcome, int) else (0, str(outcome))
        formats = Counter[str]()
        for outline, count in Counter(self._model.layer_weights()).items():
            formats[_described(outline)] += count
        return Plan(
            model=self._config.model,
            quantization=self._model.quantization,
            formats=[name for name, _ in formats.most_common()],
            dtype=str(sizing.dtype).removeprefix("torch."),
            device=card.name if card else "cpu",
            device_bytes=sizing.memory,
            memory_fraction=fraction,
            kernels={name: "+".join(sorted(kinds)) for name, kinds in sorted(sizing.kernels.chosen.items())},
            trades=described_trades(self._config, self._model, self._machine, sizing.kernels.chosen),
            ranks=sizing.ranks(pages),
            max_batch_size=sizing.requests,
            max_step_tokens=sizing.step_tokens,
            kv_cache_tokens=pages * PAGE_SIZE,
            max_context=min(sizing.context, pages * PAGE_SIZE),
            wanted_context=sizing.context,
            problem=problem,
            advice=[] if sizing.is_useful(fraction) else list(self._advice(fraction)),
        )

    def refusal(self, device_share: float = 1) -> SmidgenError | None:
        """Only if the model cannot fit however wrong the estimates are."""
        outcome = self.sizing.pages(self._fraction(device_share), at_best=True)
        return None if isinstance(outcome, int) else type(outcome)(self.plan(device_share).summary)

    def _fraction(self, device_share: float) -> float:
        return self._config.memory_fraction or DEFAULT_FRACTION[self._machine.kind] * device_share

    def _advice(self, fraction: float) -> Iterator[str]:
        """For each kind of change, the smallest with which a plan fits."""
        config, sizing, machine = self._config, self.sizing, self._machine
        if sizing.is_useful(highest := _HIGHEST_FRACTION[machine.kind]):
            enough = (each / 100 for each in range(5, 100, 5) if sizing.is_useful(each / 100))
            yield f"memory_fraction: {next(enough, highest)}"
        tokens, steps = sizing.fitting_pages(fraction) * PAGE_SIZE, ((256, 2048), (64, 1024), (16, 256))
        cache_keys = [key for key in ("kv_cache_tokens", "max_context") if getattr(config, key)]
        ladders: list[list[dict[str, Any]]] = [
            [{key: min(tokens, config.kv_cache_tokens or tokens, getattr(config, key)) for key in cache_keys}],
            [{"adapter_slots": count} for count in (32, 8, 4, 2, 1) if count < config.adapter_slots],
            [{"max_batch_size": size, "max_step_tokens": most} for size, most in steps if size < sizing.requests],
            [{"quantization": name} for name in ("int8", "int4") if self._model.can_be_quantized],
            [{"tensor_parallel": size} for size in _DEGREES if size > config.tensor_parallel and machine.card],
        ]
        for ladder in ladders:
            if change := next((each for each in ladder if self._fits_with(each, fraction)), None):
                text = " and ".join(f"{key}: {value}" for key, value in change.items())
                lacks_gpus = machine.gpus is not None and change.get("tensor_parallel", 0) > machine.gpus
                yield text + " (on that many GPUs)" * lacks_gpus

    def _fits_with(self, change: dict[str, Any], fraction: float) -> bool:
        try:
            model = self._model
            if "quantization" in change:
                model = model.quantized(change["quantization"])
            require_4_bit_layers(self._config, model)
            return Sizing(model, self._config.replace(**change), self._machine, self._draft).is_useful(fraction)
        except ConfigError:
            return False


def _described(outline: Outline) -> str:
    row = outline.row(range(outline.inputs))
    if isinstance(row, DenseWeight):
        return str(outline.dtype).removeprefix("torch.")
    name = f"{'int' if isinstance(row, IntWeight) else 'float'}{row.bits}"
    size = int(row.groups.bincount().max())
    groups = "a scale for each output" if row.scales.shape[1] == 1 else f"groups of {size}"
    return f"{name} with {groups}{' in act-order' * outline.is_shuffled}"
