"""Runs the workloads on one model and gathers the figures."""

import dataclasses
import logging
import time
from collections.abc import Callable
from statistics import median
from typing import Any

from smidgen.bench import peers, startup, workloads
from smidgen.checkpoint import is_quantized
from smidgen.config import ModelConfig
from smidgen.engine import Engine
from smidgen.engine.download import model_folder
from smidgen.errors import ConfigError, EngineError
from smidgen.model_files import weight_files

log = logging.getLogger(__name__)


def _medians(
    workload: Callable[[Engine, int], dict[str, float]], engine: Engine, requests: int, runs: int
) -> dict[str, float]:
    log.info("Timing %s, %d at once", workload.__name__, requests)
    samples = [workload(engine, requests) for _ in range(runs)]
    return {figure: median(sample[figure] for sample in samples) for figure in samples[0]}


def measure(
    config: ModelConfig, batches: list[int], offline: int, runs: int, server_start: bool, transformers: bool
) -> dict[str, Any]:
    folder = model_folder(config)  # so that no download is timed
    if transformers and is_quantized(folder):
        raise ConfigError("--transformers needs an unquantized checkpoint; --quantization may go with it")
    report: dict[str, Any] = {"runs": runs, "startup": startup.cold_and_warm(config) if server_start else {}}
    start = time.perf_counter()
    with Engine(config) as engine:
        report["startup"]["engine_seconds"] = time.perf_counter() - start
        info = engine.info
        if info.fallbacks:
            raise EngineError(f"a kernel fell back, so the figures would not be Smidgen's: {info.fallbacks[0]}")
        if info.max_context < (needed := workloads.PROMPT_TOKENS + workloads.DECODE_TOKENS):
            raise ConfigError(f"the benchmark needs a context of {needed} tokens, and the model has {info.max_context}")
        if (largest := max(batches, default=0)) > (fitting := min(info.max_batch_size, info.kv_cache_tokens // needed)):
            raise ConfigError(f"--batch {largest} cannot run at once: max_batch_size and the cache allow {fitting}")
        report["logprob_gap"] = max(workloads.check_answers(engine, batch) for batch in {*batches, offline or 1})
        report["decode"] = {batch: _medians(workloads.decode, engine, batch, runs) for batch in batches}
        if offline:
            report["offline"] = {"requests": offline, **_medians(workloads.offline, engine, offline, runs)}

    device = "cpu" if info.device == "cpu" else "cuda"
    report["model"] = dataclasses.asdict(info) | {"disk_bytes": sum(f.stat().st_size for f in weight_files(folder))}
    report["read_bytes_per_second"] = peers.read_bytes_per_second(device)
    for figures in report["decode"].values():
        figures["bandwidth_share"] = figures["bytes_per_second"] / report["read_bytes_per_second"]
    if transformers:
        report["transformers_tokens_per_second"] = peers.transformers_decode_rates(folder, device, runs)
    return report
