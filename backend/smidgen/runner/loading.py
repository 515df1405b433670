"""Loads a model and its draft model, with each kernel self-tested on the way."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from smidgen.checkpoint import Checkpoint
from smidgen.contracts.config import ModelConfig
from smidgen.contracts.messages import Load, Progress, SelfTest
from smidgen.errors import CheckpointError, ConfigError
from smidgen.files.model_folder import fingerprints
from smidgen.model.config_json import read_spec
from smidgen.model.decoder import Decoder
from smidgen.model.draft_head import StoredHead
from smidgen.model.loading import DecoderLoader
from smidgen.model.spec import ModelSpec
from smidgen.ops import Ops, Selector, Target
from smidgen.ops.compile_ahead import compile_ahead
from smidgen.ops.head import LEAST_FRACTION
from smidgen.ops.selector import Rules
from smidgen.ops.self_test_cache import SelfTestCache, cache_path
from smidgen.ranks.group import Group
from smidgen.runner.limits import choose_dtype
from smidgen.runner.speculation.draft_model import draft_context

Report = Callable[[Progress | SelfTest], None]


class Loaded(NamedTuple):
    decoder: Decoder
    compile_ahead_seconds: float


def target_for(config: ModelConfig, device: torch.device, dtype: torch.dtype, max_tokens: int) -> Target:
    return Target(
        device,
        dtype,
        max_tokens,
        fp8_arithmetic=config.fp8_arithmetic,
        has_adapters=config.uses_adapters,
        max_expert_adapter_rank=config.max_expert_adapter_rank or 0,
        fp8_cache=config.kv_cache_dtype == "fp8",
        fp8_activations=config.fp8_activations,
        int8_head=config.head_quantization == "int8",
        screens_head=(config.memory_fraction or 1) >= LEAST_FRACTION,
    )


def draft_target(served: Target, dtype: torch.dtype) -> Target:
    """A draft model has no adapters, no lossy options and no screen."""
    exact = replace(served, fp8_cache=False, fp8_activations=False, int8_head=False)
    return replace(exact, dtype=dtype, has_adapters=False, screens_head=False)


def check_draft_model(spec: ModelSpec) -> ModelSpec:
    if spec.has_state:
        raise ConfigError(
            "it has recurrent layers, which cannot take back a rejected draft of their own. "
            "Leave it out, and speculate drafts by n-gram lookup"
        )
    return spec


def load_decoder(
    load: Load,
    spec: ModelSpec,
    checkpoint: Checkpoint,
    *,
    target: Target,
    group: Group,
    max_context: int,
    report: Report,
    head: StoredHead | None = None,
) -> Loaded:
    def loader(rules: Rules) -> DecoderLoader:
        ops = Ops(Selector(target, rules), spec.norm_shape, spec.vocab_size)
        return DecoderLoader(spec, checkpoint, ops, group, max_context)

    report(Progress("testing kernels", 0, 1))
    rules = _kernel_rules(load, target, (fingerprints(load.folder), group.rank, group.size), report)
    seconds = compile_ahead(load, target, rules, report, lambda rules: loader(rules).one_part_of_each_kind())
    decoder = loader(rules).decoder(lambda done: report(Progress("loading layers", done, len(spec.layers))), head)
    if target.device.type == "cuda":
        torch._C._host_emptyCache()  # torch would keep the pinned memory through which the experts came
    return Loaded(decoder, seconds)


def load_draft_model(load: Load, served: Decoder, report: Report) -> Loaded:
    """Whole, and as it is stored."""
    assert load.draft_folder

    def report_as_draft(news: Progress | SelfTest) -> None:
        report(replace(news, phase=f"{news.phase} of the draft model") if isinstance(news, Progress) else news)

    config = load.config.replace(quantization="auto")
    load = replace(load, config=config, folder=load.draft_folder, place=None)
    group = Group(served.ops.target.device)
    try:
        spec = check_draft_model(read_spec(load.folder))
        return load_decoder(
            load,
            spec,
            Checkpoint(load.folder, "auto", group.device),
            target=draft_target(served.ops.target, choose_dtype(config, spec, group)),
            group=group,
            max_context=draft_context(spec, served.spec, served.max_context),
            report=report_as_draft,
        )
    except (CheckpointError, ConfigError) as error:
        raise type(error)(f"draft_model: {error}") from None


def _kernel_rules(load: Load, target: Target, use: object, report: Report) -> Rules:
    config = load.config
    # What counts as a hang depends on the time limit.
    path = cache_path(target.device, repr((target, use, config.quantization, config.stall_timeout)))
    self_test_cache = SelfTestCache(path, load.trust)
    if config.strict_kernels:
        self_test_cache.faults.clear()  # the model would otherwise fail for ever on a fault that may be gone
    if load.faulty_kernels:
        self_test_cache.faults |= load.faulty_kernels
        self_test_cache.save()
    return Rules(config.strict_kernels, config.disable_kernels, self_test_cache, report)
