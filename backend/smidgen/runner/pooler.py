"""The pooler, which takes the sampler's place: it makes one vector of each request's hidden states."""

import numpy as np
import torch

from smidgen.contracts.step import Step, StepResult
from smidgen.model.decoder import Decoder
from smidgen.runner.batch import FlatBatch
from smidgen.runner.sampling.results import PendingResult
from smidgen.runner.transfer import Download, float_bits, upload


class PendingPooled(PendingResult):
    def __init__(self, vectors: torch.Tensor | None) -> None:
        self._download = Download(None if vectors is None else [vectors])

    def wait(self) -> StepResult:
        [arrived] = self._download.tensors()
        if not arrived:
            return StepResult([])
        vectors = arrived[0].numpy().copy()  # out of the pinned memory
        are_numbers = np.isfinite(vectors).all(1)
        return StepResult([0 if is_number else None for is_number in are_numbers], pooled=list(vectors))


class Pooler:
    def __init__(self, decoder: Decoder, rows: int) -> None:
        assert decoder.spec.pooling and decoder.pooling_head
        self._mode = decoder.spec.pooling.mode
        self._head = decoder.pooling_head
        self._is_first_rank = decoder.group.rank == 0
        self._device = decoder.ops.target.device
        # Of each row: the positions that are pooled, and the weighted sum of those that earlier chunks had.
        self._firsts = np.zeros(rows, np.int64)
        self._ends = np.zeros(rows, np.int64)
        summed_rows = rows if decoder.spec.pooling.needs_every_token else 0
        self._sums = torch.zeros(summed_rows, decoder.spec.hidden_size, device=self._device)

    def pool(self, step: Step, batch: FlatBatch, hidden: torch.Tensor) -> PendingPooled:
        """A vector for each request whose last token the step has. All ranks have the same states, so one pools."""
        if not self._is_first_rank:
            return PendingPooled(None)
        if self._mode != "lasttoken":
            self._add_to_sums(step, batch, hidden)
        if not step.sampled:
            return PendingPooled(None)
        places, rows = upload(self._device, step.sampled, batch.rows[step.sampled])
        pooled = hidden.index_select(0, places) if self._mode == "lasttoken" else self._sums.index_select(0, rows)
        return PendingPooled(self._head(pooled))

    def _add_to_sums(self, step: Step, batch: FlatBatch, hidden: torch.Tensor) -> None:
        """Such a request begins at position 0, also after preemption, since it has no prefix cache."""
        for admission in step.admitted:
            self._firsts[admission.row] = admission.pooled_from
            self._ends[admission.row] = admission.prompt_length
        admitted = [admission.row for admission in step.admitted]
        new_rows, rows, weights = upload(self._device, admitted, batch.rows, float_bits(self._weights(batch)))
        self._sums.index_fill_(0, new_rows.long(), 0)
        self._sums.index_add_(0, rows, hidden * weights.view(torch.float32)[:, None])

    def _weights(self, batch: FlatBatch) -> np.ndarray:
        """Each token's. Those of a request add up to 1."""
        first = self._firsts[batch.rows]
        end = self._ends[batch.rows]
        if self._mode == "cls":
            return batch.positions == first
        is_pooled = batch.positions >= first
        if self._mode == "mean":
            return is_pooled / (end - first)
        return is_pooled * (batch.positions + 1) / ((end * (end + 1) - first * (first + 1)) / 2)
