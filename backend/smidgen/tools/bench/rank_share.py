"""What the first of several ranks spends on a token, without its collectives. So one device is enough to time it."""

import random
import time
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch

from smidgen.contracts.config import ModelConfig
from smidgen.contracts.messages import Load, Outputs, Submit
from smidgen.contracts.sampling import SamplingParams
from smidgen.errors import EngineError
from smidgen.files.model_folder import weight_files
from smidgen.ranks.group import Group
from smidgen.runner.device import choose_device
from smidgen.tools.bench.workloads import DECODE_TOKENS, PROMPT_TOKENS, TEMPERATURE, TOP_P, check_gap, check_kernels
from smidgen.worker.loop import Loop


class _FirstOfSeveral(Group):
    """Its sums are its own part, and its logits stand for every rank's: another model, but as much work."""

    def __init__(self, device: torch.device, size: int) -> None:
        super().__init__(device)
        self.size = size

    def gather(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [x] * self.size


def _answer(loop: Loop, prompt: list[int], tokens: int, **settings: Any) -> list[tuple[float, Outputs]]:
    """Each token's outputs, with when they came."""
    sampling = SamplingParams(temperature=TEMPERATURE, top_p=TOP_P, **settings)
    arrivals = []
    loop.scheduler.submit(
        Submit(request_id=0, prompt_ids=prompt, sampling=sampling, max_tokens=tokens, stop_ids=frozenset())
    )
    while not loop.scheduler.is_idle:
        loop.turn(lambda outputs: arrivals.append((time.perf_counter(), outputs)))
    if (count := sum(len(outputs.token_ids) for _, outputs in arrivals)) != tokens:
        raise EngineError(f"a benchmark request got {count} tokens of {tokens}")
    return arrivals


def time_first_rank(config: ModelConfig, folder: Path, size: int, runs: int) -> dict[str, float]:
    config = config.replace(speculate=0)
    loop = Loop(Load(config, folder), lambda progress: None, _FirstOfSeveral(choose_device(config), size))
    check_kernels(loop.ready)
    checked, *prompts = (random.choices(range(loop.ready.vocab_size), k=PROMPT_TOKENS) for _ in range(1 + runs))

    decoded = [outputs for _, outputs in _answer(loop, checked, 16, logprobs=0)]
    text = checked + [outputs.token_ids[0] for outputs in decoded]
    scores = _answer(loop, text, 1, prompt_logprobs=0)[0][1].prompt_logprobs[0][PROMPT_TOKENS - 1 :]
    gap = mean(abs(outputs.logprobs[0] - score) for outputs, score in zip(decoded, scores, strict=True))
    check_gap(gap, loop.ready, batch=1)

    timed = [_answer(loop, prompt, DECODE_TOKENS) for prompt in prompts]
    return {
        "token_ms": 1e3 * median(each[-1][0] - each[0][0] for each in timed) / (DECODE_TOKENS - 1),
        "weight_bytes": loop.ready.weight_bytes,
        "even_share_bytes": sum(file.stat().st_size for file in weight_files(folder)) / size,
        "logprob_gap": gap,
    }
