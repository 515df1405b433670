"""A model in our own engine, but in this process: KL divergence needs whole logits, which a worker never sends."""

import dataclasses
import gc
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Self

import torch

from smidgen.contracts.config import ModelConfig
from smidgen.contracts.messages import Load, Outputs, Progress, SelfTest, Submit
from smidgen.contracts.sampling import SamplingParams
from smidgen.errors import EngineError
from smidgen.tools.quantize.job import Sample
from smidgen.tools.quantize.progress import Show
from smidgen.worker.loop import Loop

log = logging.getLogger(__name__)

BATCH_SIZE = 128


@dataclasses.dataclass(frozen=True)
class Predictions:
    """What a model expects after each token of some samples, kept small: logits are made when they are needed."""

    hidden: torch.Tensor  # [tokens, hidden size], on the CPU
    targets: torch.Tensor  # [tokens]: the token that really follows
    head: Callable[[torch.Tensor], torch.Tensor | None]
    device: torch.device

    def log_probabilities(self, rows: slice) -> torch.Tensor:
        logits = self.head(self.hidden[rows].to(self.device))
        assert logits is not None  # only a follower gets none, and this is the one rank
        return logits.log_softmax(1)


class LoadedModel:
    """Leaving its `with` block frees the device, but for the heads that its Predictions hold."""

    def __init__(self, config: ModelConfig, folder: Path, context: int, name: str, show: Show) -> None:
        self._context = context
        self._name = name
        self._show = show
        config = config.replace(
            max_context=context,
            max_step_tokens=context,
            max_batch_size=min(BATCH_SIZE, context),
            memory_fraction=0.9,
            prefix_cache=False,
            speculate=0,
        )
        log.info("Loading %s, and testing its kernels", name)
        self._loop = Loop(Load(config, folder), self._show_loading)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        del self._loop
        free_device()

    @property
    def rounds_activations(self) -> bool:
        return "fp8_matmul" in self._loop.ready.kernels

    def continue_openings(self, openings: list[Sample]) -> list[Sample]:
        """Each opening, filled up to the context by seeded sampling."""
        samples = [list(opening) for opening in openings]
        for index, opening in enumerate(openings):
            room = self._context - len(opening)
            sampling = SamplingParams(max_tokens=room, seed=index, ignore_eos=True)
            self._loop.scheduler.submit(
                Submit(
                    request_id=index, prompt_ids=list(opening), sampling=sampling, max_tokens=room, stop_ids=frozenset()
                )
            )

        def deliver(outputs: Outputs) -> None:
            for cause in outputs.failed.values():
                raise EngineError(f"{self._name} cannot write text: {cause}")
            for index, token in zip(outputs.request_ids, outputs.token_ids, strict=True):
                samples[index].append(token)

        while not self._loop.scheduler.is_idle:
            self._loop.turn(deliver)
            self._show("Sampling tokens", sum(map(len, samples)), len(samples) * self._context)
        return samples

    def predict(self, samples: list[Sample]) -> Predictions:
        runner = self._loop.runner
        hidden = []
        for done, sample in enumerate(samples):
            self._show(f"Evaluating {self._name}", done, len(samples))
            # A step has room for a whole sample, and nothing is cached, so one step gives every token's state.
            self._loop.scheduler.submit(
                Submit(
                    request_id=done,
                    prompt_ids=sample[:-1],
                    sampling=SamplingParams(max_tokens=1),
                    max_tokens=1,
                    stop_ids=frozenset(),
                )
            )
            self._loop.turn(lambda outputs: None)
            hidden.append(runner.hidden.last.to("cpu", copy=True))
            self._loop.turn(lambda outputs: None)
        self._show(f"Evaluating {self._name}", len(samples), len(samples))
        targets = torch.tensor([token for sample in samples for token in sample[1:]])
        head = dataclasses.replace(runner.decoder, layers=[]).logits
        return Predictions(torch.cat(hidden), targets, head, runner.device)

    def _show_loading(self, progress: Progress | SelfTest) -> None:
        if isinstance(progress, Progress) and progress.phase == "loading layers":
            self._show(f"Loading the layers of {self._name}", progress.done, progress.total)


def free_device() -> None:
    gc.collect()
    torch.cuda.empty_cache()
