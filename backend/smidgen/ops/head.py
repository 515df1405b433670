"""The head's screen, which spares most steps of a small batch from reading the whole head."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import torch

from smidgen.ops.selection import Operation, Run, kernel_module, triton_kernel
from smidgen.ops.selector import Selector
from smidgen.ops.target import Target
from smidgen_kernels.head.reference import FEW_ROWS, Screen, contending_logits, empty_screen, screen_of
from smidgen_kernels.head.reference import most_rows_for as most_rows_for
from smidgen_kernels.sampling.reference import SamplingTensors

FEWEST_WEIGHTS = 1 << 26  # in a smaller head, the screen's launches take most of what it saves
# Beyond these two, the KV cache needs the memory more.
MOST_LAYER_BYTES = 32 << 30
LEAST_FRACTION = 0.8  # of the GPU's memory
_TESTED_TOP_K = 8
_CHECK_EVERY = 64  # steps
_PAUSE = 4096  # steps
_MOST_SCORED = 0.25  # of the head, by all of a step's rows together


class Head(NamedTuple):
    matrix: torch.Tensor
    cap: float | None


class ScreenedHead:
    """Where a model's bounds are so loose that screening is slower, it pauses. The draws are the same either way."""

    def __init__(self, kernel: Run, screen: Screen) -> None:
        self._kernel = kernel
        self._screen = screen
        self.nbytes = screen.nbytes
        self._steps = 0
        self._scored = torch.zeros((), dtype=torch.int64)

    def logits(self, x: torch.Tensor, sampling: SamplingTensors) -> torch.Tensor:
        self._steps += 1
        if self._steps <= 0:
            return contending_logits(x, self._screen, sampling)
        logits: torch.Tensor = self._kernel(x, self._screen, sampling)
        if self._steps % _CHECK_EVERY == 1:
            self._scored = logits.isfinite().sum().to("cpu", non_blocking=True)
        elif self._steps % _CHECK_EVERY == 0 and self._scored > _MOST_SCORED * logits.shape[1]:  # it has long arrived
            self._steps = -_PAUSE
        return logits

    def __call__(self, x: torch.Tensor, sampling: SamplingTensors) -> torch.Tensor:
        """What the self-test compares, since the other logits may be left out."""
        logits: torch.Tensor = self._kernel(x, self._screen, sampling)
        return logits.topk(_TESTED_TOP_K).values


def _reference(target: Target, head: Head) -> Run:
    return ScreenedHead(contending_logits, screen_of(head.matrix[:1], head.cap)._replace(head=head.matrix))


def _triton(target: Target, head: Head) -> Run:
    return ScreenedHead(
        partial(kernel_module("head.triton_kernel").contending_logits, gpu=target.gpu), screen_of(*head)
    )


def _cases(target: Target, head: Head) -> Iterator[tuple[torch.Tensor, SamplingTensors]]:
    for rows in (FEW_ROWS, FEW_ROWS + 1):
        top_k = target.ints([_TESTED_TOP_K] * rows)
        ones = torch.ones(rows, device=target.device)
        yield target.random(rows, head.matrix.shape[1]), SamplingTensors(ones, top_k, ones, 0 * ones, top_k, top_k)


_ANY_GPU = triton_kernel(_triton)
_ON_HOPPER = replace(  # it has not been timed on other cards, which also have less memory to spare
    _ANY_GPU,
    is_for=lambda target: _ANY_GPU.is_for(target) and target.gpu.is_hopper,
    lay_out=lambda target, head: empty_screen(*head),
)
HEAD_SCREEN = Operation("head_screen", _reference, (_ON_HOPPER,), _cases)


def screened_head(selector: Selector, head: Head, *, ranks: int, layer_bytes: int) -> ScreenedHead | None:
    """Only the first rank knows of a step's grammars, so several ranks use their plain heads."""
    target = selector.target
    is_worthwhile = head.matrix.numel() >= FEWEST_WEIGHTS and layer_bytes <= MOST_LAYER_BYTES
    if ranks > 1 or not (target.screens_head and is_worthwhile):
        return None
    operation = replace(HEAD_SCREEN, precision=target.dtype)
    return cast(ScreenedHead | None, selector.fast(operation, head, f"{list(head.matrix.shape)}, cap {head.cap}"))
