"""Plans each model, starts it with every self-test run afresh, and generates a few tokens."""

import contextlib
import dataclasses
import logging
import time
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from smidgen.contracts.config import ModelConfig
from smidgen.engine import Engine
from smidgen.errors import SmidgenError
from smidgen.plan.report import Outcome
from smidgen.plan.text import as_data, as_lines

PROMPT = "The capital of France is"
_TOKENS = 16
_LOADED = ("device", "dtype", "quantization", "max_context", "kv_cache_tokens", "weight_bytes")


def cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, SmidgenError) else "".join(traceback.format_exception(error))


def try_models(configs: Mapping[str, ModelConfig], as_text: bool) -> dict[str, dict[str, Any]]:
    """One at a time, each with the share of memory that a server would give it."""
    outcomes = _plans(configs)
    reports = {}
    for name, config in configs.items():
        outcome = outcomes[name]
        report: dict[str, Any] = {"config": config.model_dump(mode="json", exclude_defaults=True)}
        report["plan"] = as_lines(outcome) if as_text else as_data(outcome)
        with _warnings() as warnings:
            try:
                _try(config, outcome, report)
            except Exception as error:
                report["failure"] = cause_of(error)
        reports[name] = report | {"warnings": warnings}
    return reports


def _plans(configs: Mapping[str, ModelConfig]) -> dict[str, Outcome]:
    try:
        from smidgen.plan.machine import Machine  # late: a torch that cannot be imported belongs in the report
        from smidgen.plan.together import plan_together

        return plan_together(configs, Machine.here)
    except Exception as error:
        return {name: Outcome(error=SmidgenError(cause_of(error))) for name in configs}


def _try(config: ModelConfig, outcome: Outcome, report: dict[str, Any]) -> None:
    """Fills in the report as it goes, so that a failure leaves what came before it."""
    if outcome.error and outcome.is_refused and not config.ray_address:
        raise outcome.error
    engine = Engine(config)
    began = time.monotonic()
    engine.device_share = outcome.device_share
    engine.gpus = outcome.gpus
    engine.retest_kernels = True
    with engine:
        info = dataclasses.asdict(engine.info)
        report["loaded"] = {key: info[key] for key in _LOADED} | {"seconds": round(time.monotonic() - began, 1)}
        report |= {"kernels": info["kernels"], "fallbacks": info["fallbacks"]}
        if engine.pooling:
            pooled = engine.embed(PROMPT) if engine.pooling.task == "embed" else engine.classify(PROMPT)
            report["pooled"] = {"task": engine.pooling.task, "text": PROMPT, "start": pooled[:_TOKENS].tolist()}
            return
        prompt_ids = engine.tokenizer.encode(PROMPT)[: engine.info.max_context - 1]
        count = min(_TOKENS, engine.info.max_context - len(prompt_ids))
        answer = engine.generate(prompt_ids, max_tokens=count, temperature=0, ignore_eos=True)
        report["generation"] = {"prompt": PROMPT, "text": answer.text, "token_ids": answer.token_ids}


@contextlib.contextmanager
def _warnings() -> Iterator[list[str]]:
    lines: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            lines.append(record.getMessage())

    logger = logging.getLogger("smidgen")
    collector = Collector(logging.WARNING)
    logger.addHandler(collector)
    try:
        yield lines
    finally:
        logger.removeHandler(collector)
