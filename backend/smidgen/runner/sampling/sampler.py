"""Each row's sampling settings, and the step from logits to tokens."""

import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from smidgen.contracts.sampling import SamplingParams
from smidgen.contracts.step import Admission
from smidgen.ops import Ops, SamplingTensors
from smidgen.ops.head import most_rows_for
from smidgen.runner.sampling.filters import AwaitMasks, GrammarMasks, keep_typical
from smidgen.runner.sampling.penalties import Penalties
from smidgen.runner.sampling.results import Logprobs, Sampled
from smidgen.runner.transfer import Ints, float_bits, upload

COLDEST = 1e-5  # a lower temperature is greedy
NO_LOGPROBS = -1
# Odd constants that take a request's two keys to different values at each position.
KEY_STRIDES = np.array([[0x9E3779B1], [0x85EBCA77]], np.uint32)
_SIGNED_STRIDES = KEY_STRIDES.astype(np.int32).ravel().tolist()


class Verification(NamedTuple):
    """Of a step with drafts, whose first places are its first tokens."""

    inputs: torch.Tensor  # the step's tokens
    shift_rows: np.ndarray | None  # for each place, the row whose accepted drafts its position lacks


def advance(tensors: SamplingTensors, positions: torch.Tensor | int) -> None:
    """Give them the noise of later positions."""
    for keys, stride in zip((tensors.key_low, tensors.key_high), _SIGNED_STRIDES, strict=True):
        keys.add_(positions, alpha=stride)


def sampling_tensors(columns: Sequence[torch.Tensor]) -> SamplingTensors:
    """From `Sampler.columns`, once they are on the device."""
    temperature, top_p, min_p = (bits.view(torch.float32) for bits in columns[:3])
    return SamplingTensors(temperature, columns[3], top_p, min_p, *columns[4:6])


class Sampler:
    def __init__(self, ops: Ops, rows: int, vocab_size: int) -> None:
        self._ops = ops
        self._device = ops.target.device
        self._vocab_size = vocab_size
        self._penalties = Penalties(rows, vocab_size, self._device)
        self._filters = np.zeros((3, rows), np.float32)  # temperature, top-p, min-p
        self._top_k = np.zeros(rows, np.int32)
        self._keys = np.zeros((2, rows), np.uint32)
        self._typical: dict[int, SamplingParams] = {}  # by row
        self._masks = GrammarMasks(self._device)
        self._logprobs = np.full(rows, NO_LOGPROBS)
        self._most_screened = np.zeros(rows, np.int32)  # the most rows in a screened step with this one
        # Of each row, and the padding row: its last token, and how many drafts its last verification accepted.
        self.outcomes = torch.zeros(2, rows + 1, dtype=torch.int32, device=self._device)
        self.last_tokens, self._accepted = self.outcomes

    def admit(self, admission: Admission) -> None:
        sampling = admission.sampling
        row = admission.row
        greedy = sampling.temperature < COLDEST or sampling.top_k == 1
        self._filters[:, row] = 0 if greedy else sampling.temperature, sampling.top_p, sampling.min_p
        self._top_k[row] = self._top_k_of(sampling)
        self._typical.pop(row, None)
        if sampling.typical_p < 1 and not greedy:  # keep_typical leaves the kernel only the temperature
            self._typical[row] = sampling
            self._filters[1:, row] = 1, 0
            self._top_k[row] = 0
        self._keys[:, row] = np.frombuffer(hashlib.blake2b(hex(admission.seed).encode(), digest_size=8).digest(), "<u4")
        self._logprobs[row] = NO_LOGPROBS if sampling.logprobs is None else min(sampling.logprobs, self._vocab_size)
        self._penalties.admit(admission)
        temperature, top_p, min_p = self._filters[:, row].tolist()
        most = most_rows_for(temperature, int(self._top_k[row]), top_p, min_p)
        needs_every_logit = row in self._typical or self._penalties.changes(row) or sampling.logprobs is not None
        self._most_screened[row] = 0 if needs_every_logit else most

    def can_screen(self, rows: list[int]) -> bool:
        """Whether the logits of the tokens that contend are enough for these rows, if they have no grammar."""
        return bool(len(rows) <= self._most_screened[rows].min())

    def columns(self, rows: np.ndarray, positions: Ints) -> list[np.ndarray]:
        keys = (self._keys[:, rows] + KEY_STRIDES * np.array(positions, np.uint32)).astype(np.int32)
        return [*float_bits(self._filters[:, rows]), self._top_k[rows], *keys]

    def tensors(self, rows: list[int], positions: list[int]) -> SamplingTensors:
        return self._upload(np.array(rows), positions)[0]

    def sample(
        self,
        logits: torch.Tensor | Callable[[SamplingTensors], torch.Tensor],
        rows: list[int],
        positions: list[int],
        masks: AwaitMasks | None = None,
        verification: Verification | None = None,
    ) -> Sampled:
        """Choose the token at each row's position. The noise depends on the seed and that position alone.

        So a draft is right if it is the token that was drawn before it, and those after a wrong one become REJECTED.
        """
        at = np.array(rows)
        wanted = np.flatnonzero(self._logprobs[at] != NO_LOGPROBS)
        shifted = [verification.shift_rows] if verification and verification.shift_rows is not None else []
        tensors, (device_rows, scored, *shift_rows) = self._upload(at, positions, at, wanted, *shifted)
        if shift_rows:
            advance(tensors, self._accepted.index_select(0, *shift_rows))
        if callable(logits):  # the screen, which needs the noise
            logits = logits(tensors)
        logprobs = logits[scored].log_softmax(1) if len(wanted) else None

        self._penalties.apply(logits, rows, positions, verification.inputs if verification else None)
        if masks:
            self._masks.apply(logits, masks())
        for place, row in enumerate(rows if self._typical else ()):
            if sampling := self._typical.get(row):
                keep_typical(logits[place], sampling, top_k=self._top_k_of(sampling))
        drawn = self._ops.sample(logits, tensors)
        tokens = drawn.clamp(min=0)  # the next step is under way before the host sees an invalid one
        if verification:
            drawn = self._ops.accept(drawn, verification.inputs, device_rows, self.outcomes)
        else:
            self.last_tokens[device_rows] = tokens
        self._penalties.count(drawn, rows)

        if logprobs is None:
            return Sampled(drawn, None, [])
        counts = self._logprobs[at[wanted]].tolist()
        places = list(zip(wanted.tolist(), counts, strict=True))
        return Sampled(drawn, Logprobs.of(tokens[scored], logprobs, max(counts)), places)

    def _top_k_of(self, sampling: SamplingParams) -> int:
        return min(max(sampling.top_k, 0), self._vocab_size)

    def _upload(
        self, rows: np.ndarray, positions: list[int], *others: Ints
    ) -> tuple[SamplingTensors, list[torch.Tensor]]:
        columns = upload(self._device, *self.columns(rows, positions), *others)
        return sampling_tensors(columns[:6]), columns[6:]
