"""From a model's folder to its plan, and to what would make it fit."""

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from smidgen.checkpoint import HEADERS_ONLY, Checkpoint
from smidgen.contracts.config import ModelConfig
from smidgen.errors import ConfigError, SmidgenError
from smidgen.model.config_json import read_spec
from smidgen.model.draft_head import StoredHead
from smidgen.model.heads.choice import without_own_head
from smidgen.model.heads.opening import open_head
from smidgen.model.spec import ModelSpec
from smidgen.plan.lossy import described_options, require_4_bit_layers, require_fit_device
from smidgen.plan.machine import Machine
from smidgen.plan.metadata import ModelMetadata
from smidgen.plan.report import Plan
from smidgen.plan.shares import Need
from smidgen.plan.sizing import Sizing
from smidgen.runner.limits import DEFAULT_FRACTION, CacheSize, step_limits_for, wanted_context
from smidgen.runner.loading import check_draft_model
from smidgen.weights import DenseWeight, IntWeight, WeightMetadata

_DEGREES = (*range(2, 9), 12, 16, 24, 32)  # that are tried as advice
_HALVINGS = (1, 2, 3, 4, 64)  # of host_cache_mib; the last leaves none
_REQUEST_LENGTHS = (1024, 4096, 32768)
_SMALLER_STEPS = ((256, 2048), (64, 1024), (16, 256))  # requests and tokens
_SMALLER_IMAGES = (4096, 1024)  # in tokens
_HIGHEST_FRACTION = {"cuda": 0.95, "cpu": 0.8}


def open_model(folder: Path, config: ModelConfig) -> tuple[ModelSpec, Checkpoint]:
    """The steps that a worker takes before it reads a weight, so its errors are theirs."""
    spec = read_spec(folder, config)
    wanted_context(config, spec)
    spec.check_ranks(config.tensor_parallel)
    step_limits_for(config, spec, None)
    return spec, Checkpoint(folder, config.quantization, HEADERS_ONLY)


def draft_metadata(folder: Path, served: ModelSpec, ranks: int) -> ModelMetadata | StoredHead:
    """A draft model is loaded as it is stored."""
    if head := open_head(folder, served, ranks, HEADERS_ONLY):
        return head
    return ModelMetadata(check_draft_model(read_spec(folder)), Checkpoint(folder, "auto", HEADERS_ONLY))


class Planner:
    def __init__(
        self,
        config: ModelConfig,
        machine: Machine,
        spec: ModelSpec,
        checkpoint: Checkpoint,
        draft: ModelMetadata | StoredHead | None = None,
    ) -> None:
        if machine.gpus is not None and machine.gpus < config.tensor_parallel and not config.ray_address:
            ranks = config.tensor_parallel
            raise ConfigError(f"tensor_parallel is {ranks}, which needs {ranks} GPUs, but there are {machine.gpus}")
        self._config = config
        self._machine = machine
        self._model = ModelMetadata(spec, checkpoint)
        self._draft = draft
        self.sizing = Sizing(self._model, config, machine, draft)

    def unfit_option(self) -> SmidgenError | None:
        """Why a lossy option that the config asks for cannot take effect. There is then no `plan`."""
        try:
            require_fit_device(self._config, self._model.spec, self._machine)
            require_4_bit_layers(self._config, self._model)
            if self._config.kv_cache_dtype == "fp8":
                self._model.check_cache_scales()
        except SmidgenError as error:
            return error
        return None

    @property
    def need(self) -> Need:
        need = self.sizing.need
        if not self._without_own_head:
            return need
        headless = self._without_own_head.need
        return replace(need, least=headless.least, optional=need.likely - headless.likely + headless.optional)

    def plan(self, device_share: float = 1) -> Plan:
        sizing = self.sizing
        card = self._machine.card
        fraction = self._fraction(device_share)
        if not sizing.is_useful(fraction) and self._without_own_head:
            return replace(self._without_own_head.plan(device_share), leaves_out_head=True)
        outcome = sizing.cache(fraction)
        cache = outcome if isinstance(outcome, CacheSize) else CacheSize(blocks=0, max_context=0)
        formats = Counter[str]()
        for weight, count in self._model.layer_weights().items():
            formats[_described(weight.metadata)] += count
        return Plan(
            model=self._config.model,
            task=pooling.task if (pooling := self._model.spec.pooling) else "generate",
            quantization=self._model.quantization,
            formats=[name for name, _ in formats.most_common()],
            dtype=str(sizing.ops.target.dtype).removeprefix("torch."),
            device=card.name if card else "cpu",
            device_bytes=sizing.memory,
            memory_fraction=fraction,
            kernels=dict(sorted(sizing.ops.kernels.items())),
            trades=described_options(self._config, self._model, self._machine, sizing.ops.kernels),
            draft_head=sizing.head.head_spec.name if sizing.head else None,
            most_drafts=sizing.config.speculate or 0,
            replicas=self._config.data_parallel,
            ranks=sizing.ranks(cache),
            max_batch_size=cache.most_running(sizing.limits.requests),
            max_step_tokens=sizing.limits.tokens,
            kv_cache_tokens=sizing.layout.tokens_in(cache.blocks),
            state_slots=cache.state_slots,
            host_cache_tokens=sizing.layout.tokens_in(sizing.host.blocks),
            host_cache_snapshots=sizing.host.snapshots,
            max_context=cache.max_context,
            wanted_context=sizing.context,
            requests=self._requests(cache),
            problem=None if isinstance(outcome, CacheSize) else str(outcome),
            advice=[] if sizing.is_useful(fraction) else list(self._advice(fraction)),
        )

    def refusal(self, device_share: float = 1) -> SmidgenError | None:
        """Only if the model cannot fit however wrong the estimates are."""
        outcome = self.sizing.cache(self._fraction(device_share), at_best=True)
        if isinstance(outcome, CacheSize):
            return None
        if self._without_own_head:
            return self._without_own_head.refusal(device_share)
        return type(outcome)(self.plan(device_share).summary)

    @cached_property
    def _without_own_head(self) -> "Planner | None":
        """A worker that lacks the room leaves out the checkpoint's head. None if there is no such head."""
        if self._draft or not self.sizing.head or self.sizing.host_problem:
            return None
        other = copy.copy(self)
        other._config = without_own_head(self._config)
        other.sizing = Sizing(self._model, other._config, self._machine, None)
        return other

    def _requests(self, cache: CacheSize) -> dict[int, int]:
        limits = self.sizing.limits
        lengths = [length for length in _REQUEST_LENGTHS if length < cache.max_context] + [cache.max_context]
        return {
            length: min(
                cache.most_running(limits.requests),
                self.sizing.layout.requests_at_once(cache.blocks, length, limits.tokens),
            )
            for length in lengths
            if length
        }

    def _fraction(self, device_share: float) -> float:
        return self._config.memory_fraction or DEFAULT_FRACTION[self._machine.kind] * device_share

    def _advice(self, fraction: float) -> Iterator[str]:
        """For each kind of change, the smallest with which a plan fits."""
        config = self._config
        sizing = self.sizing
        machine = self._machine
        highest = _HIGHEST_FRACTION[machine.kind]
        if sizing.is_useful(highest):
            enough = (each / 100 for each in range(5, 100, 5) if sizing.is_useful(each / 100))
            yield f"memory_fraction: {next(enough, highest)}"
        smaller_host_caches = [
            {"host_cache_mib": config.host_cache_mib >> n} for n in _HALVINGS if config.host_cache_mib
        ]
        smaller_images = [{"max_image_tokens": tokens} for tokens in _SMALLER_IMAGES]
        ladders: list[list[dict[str, Any]]] = [
            [self._fitting_cache_keys(fraction)],
            smaller_host_caches,
            [{"adapter_slots": count} for count in (32, 8, 4, 2, 1) if count < config.adapter_slots],
            [
                {"max_batch_size": size, "max_step_tokens": most}
                for size, most in _SMALLER_STEPS
                if size < sizing.limits.requests
            ],
            [*smaller_images, {"text_only": True}] if sizing.takes_images else [],
            [{"quantization": name} for name in ("int8", "int4") if self._model.can_be_quantized],
            [{"tensor_parallel": size} for size in _DEGREES if size > config.tensor_parallel and machine.card],
        ]
        for ladder in [smaller_host_caches] if sizing.host_problem else ladders:
            if change := next((each for each in ladder if self._fits_with(each, fraction)), None):
                text = " and ".join(f"{key}: {value}" for key, value in change.items())
                gpus = change.get("tensor_parallel", 0) * config.data_parallel
                lacks_gpus = machine.gpus is not None and gpus > machine.gpus
                yield text + " (on that many GPUs)" * lacks_gpus

    def _fitting_cache_keys(self, fraction: float) -> dict[str, int]:
        """The largest values that fit, for those of the cache's keys that are set."""
        config = self._config
        layout = self.sizing.layout
        blocks = self.sizing.fitting_blocks(fraction)
        keys = {}
        if config.kv_cache_tokens:
            keys["kv_cache_tokens"] = min(config.kv_cache_tokens, layout.tokens_in(blocks))
            blocks = layout.blocks_for_tokens(keys["kv_cache_tokens"])
        if config.max_context:
            keys["max_context"] = layout.longest_request(blocks, self.sizing.limits.tokens, config.max_context)
        return keys

    def _fits_with(self, change: dict[str, Any], fraction: float) -> bool:
        try:
            model = self._model
            if "quantization" in change:
                model = model.quantized(change["quantization"])
            require_4_bit_layers(self._config, model)
            return Sizing(model, self._config.replace(**change), self._machine, self._draft).is_useful(fraction)
        except ConfigError:
            return False


def _described(weight: WeightMetadata) -> str:
    row = weight.row(range(weight.inputs))
    if isinstance(row, DenseWeight):
        return str(weight.dtype).removeprefix("torch.")
    name = f"{'int' if isinstance(row, IntWeight) else 'float'}{row.bits}"
    size = int(row.groups.bincount().max())
    groups = "a scale for each output" if row.scales.shape[1] == 1 else f"groups of {size}"
    return f"{name} with {groups}{' in act-order' * weight.is_shuffled}"
