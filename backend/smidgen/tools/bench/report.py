"""Runs the workloads on one model and gathers the figures."""

import dataclasses
import logging
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any, NamedTuple

from smidgen.checkpoint import is_quantized
from smidgen.contracts.config import ModelConfig
from smidgen.contracts.messages import Ready
from smidgen.engine import Engine
from smidgen.engine.download import model_folder
from smidgen.errors import ConfigError
from smidgen.files.model_folder import weight_files
from smidgen.tools.bench import peers, startup, workloads

log = logging.getLogger(__name__)


class Wanted(NamedTuple):
    """The workloads, which share one start of the engine. A count of 0 leaves its workload out."""

    batches: list[int]
    runs: int
    sweep: bool  # every power of two too, and the largest batch, once each
    offline: int
    long_context: int
    verify_drafts: int
    server_start: bool
    transformers: bool


def _medians(workload: Callable[[], dict[str, float]], runs: int) -> dict[str, float]:
    samples = [workload() for _ in range(runs)]
    return {figure: median(sample[figure] for sample in samples) for figure in samples[0]}


def _logged(name: str, figures: dict[str, float]) -> dict[str, float]:
    log.info("%s: %.1f tokens/s, %.2f ms between tokens", name, figures["tokens_per_second"], figures["inter_token_ms"])
    return figures


def _runs_by_batch(wanted: Wanted, model: Ready) -> dict[int, int]:
    """Raises if the model cannot hold a workload."""
    needed = max(workloads.PROMPT_TOKENS, wanted.long_context) + workloads.DECODE_TOKENS
    if model.max_context < needed:
        raise ConfigError(f"the benchmark needs a context of {needed} tokens, and the model has {model.max_context}")
    fitting = min(model.max_batch_size, model.kv_cache_tokens // (workloads.PROMPT_TOKENS + workloads.DECODE_TOKENS))
    if (largest := max(wanted.batches, default=0)) > fitting:
        raise ConfigError(f"--batch {largest} cannot run at once: max_batch_size and the cache allow {fitting}")
    swept = [*(2**power for power in range(fitting.bit_length())), fitting] if wanted.sweep else []
    named = [*wanted.batches, 1] if wanted.verify_drafts else wanted.batches
    return dict(sorted((dict.fromkeys(swept, 1) | dict.fromkeys(named, wanted.runs)).items()))


def _time_workloads(engine: Engine, wanted: Wanted) -> dict[str, Any]:
    workloads.check_kernels(engine.info)
    report: dict[str, Any] = {"decode": {}}
    batches = _runs_by_batch(wanted, engine.info)
    gaps = []
    for batch, runs in batches.items():
        gaps.append(workloads.check_answers(engine, batch))
        report["decode"][batch] = _logged(f"Batch {batch}", _medians(partial(workloads.decode, engine, batch), runs))
    if length := wanted.long_context:
        gaps.append(workloads.check_answers(engine, 1, prompt_tokens=length))
        figures = _medians(partial(workloads.decode, engine, 1, prompt_tokens=length), wanted.runs)
        report["long_context"] = {"prompt_tokens": length, **_logged(f"After {length} tokens", figures)}
    if count := wanted.offline:
        gaps.append(workloads.check_answers(engine, count))
        figures = _medians(partial(workloads.offline, engine, count), wanted.runs)
        report["offline"] = {"requests": count, **_logged("Offline", figures)}
    return report | {"logprob_gap": max(gaps or [workloads.check_answers(engine, 1)])}


def _time_verifying(config: ModelConfig, plain_rate: float, runs: int) -> dict[str, float]:
    engine = Engine(config)
    engine.always_draft = True
    with engine:
        workloads.check_kernels(engine.info)
        workloads.check_answers(engine, 1)
        figures = _medians(partial(workloads.verify, engine), runs)
    plain_ms = 1e3 / plain_rate
    log.info("A step with %d drafts: %.3f ms, and without: %.3f ms", config.speculate, figures["step_ms"], plain_ms)
    return {
        "drafts": config.speculate or 0,
        **figures,
        "plain_step_ms": plain_ms,
        "cost": figures["step_ms"] / plain_ms,
    }


def measure(config: ModelConfig, wanted: Wanted) -> dict[str, Any]:
    folder = model_folder(config)  # so that no download is timed
    if wanted.transformers and is_quantized(folder):
        raise ConfigError("--transformers needs an unquantized checkpoint; --quantization may go with it")
    starts = startup.cold_and_warm(config) if wanted.server_start else {}
    start = time.perf_counter()
    plain = config.replace(speculate=0, draft_model=None) if wanted.verify_drafts else config
    with Engine(plain) as engine:
        starts["engine_seconds"] = time.perf_counter() - start
        log.info("Start-up: %s", ", ".join(f"{name} {seconds:.1f}" for name, seconds in starts.items()))
        info = engine.info
        report: dict[str, Any] = {"runs": wanted.runs, "startup": starts, **_time_workloads(engine, wanted)}
    if wanted.verify_drafts:
        plain_rate = report["decode"][1]["tokens_per_second"]
        report["verifying"] = _time_verifying(config.replace(speculate=wanted.verify_drafts), plain_rate, wanted.runs)

    device = "cpu" if info.device == "cpu" else "cuda"
    report["model"] = dataclasses.asdict(info) | {"disk_bytes": sum(f.stat().st_size for f in weight_files(folder))}
    report["read_bytes_per_second"] = peers.read_bytes_per_second(device)
    for figures in filter(None, [*report["decode"].values(), report.get("long_context")]):
        figures["bandwidth_share"] = figures["bytes_per_second"] / report["read_bytes_per_second"]
        figures["limit_tokens_per_second"] = figures["tokens_per_second"] / figures["bandwidth_share"]
    if wanted.transformers:
        report["transformers_tokens_per_second"] = peers.transformers_decode_rates(folder, device, wanted.runs)
    return report
