"""The drafter for heads that read the served model's hidden states. It runs on every rank."""

from functools import partial
from itertools import accumulate

import numpy as np
import torch

from smidgen.contracts.step import Drafts, Step
from smidgen.model.decoder import Decoder
from smidgen.model.forward import Hidden
from smidgen.runner.batch import FlatBatch
from smidgen.runner.rows import Rows
from smidgen.runner.sampling.results import Sampled
from smidgen.runner.sampling.sampler import Sampler
from smidgen.runner.speculation.drafter import Drafted
from smidgen.runner.speculation.paged_head import CHAIN, PagedHead, PassColumns, StoreColumns
from smidgen.runner.transfer import upload


class HeadDrafter:
    """Hidden states last only for a step, so the head stores its keys after each, whether or not anything drafts."""

    def __init__(self, model: PagedHead, served: Decoder, rows: Rows, sampler: Sampler, most_verified: int) -> None:
        self.model = model
        self.taps = model.spec.taps
        self.context = served.max_context - model.spec.block
        self._rows = rows
        self._sampler = sampler
        self._group = served.group
        self._device = served.ops.target.device
        self._rows_at_once = model.rows_at_once(most_verified)

    def propose(self, step: Step) -> Drafted | None:
        if not (step.drafts and step.drafts.previous):
            return None
        counts = step.drafts.counts[: len(step.drafts.previous)]
        self.model.chains[:, 0] = self._rows.last_tokens
        for ahead in range(1 if self.model.spec.block else counts[0]):
            going_on = sum(count > ahead for count in counts)
            for first in range(0, going_on, self._rows_at_once):
                self._pass(step, step.drafts, slice(first, min(first + self._rows_at_once, going_on)), ahead)
        firsts = list(accumulate(step.counts[: len(counts) - 1], initial=0))
        wanted = [(run, ahead) for run, count in enumerate(counts) for ahead in range(1, count + 1)]
        places, links = upload(
            self._device,
            [firsts[run] + ahead for run, ahead in wanted],
            [step.rows[run] * CHAIN + ahead for run, ahead in wanted],
        )
        return Drafted(places, self.model.chains.view(-1).index_select(0, links))

    def observe(self, step: Step, hidden: Hidden, sampled: Sampled | None) -> None:
        batch = FlatBatch.of(step, self._rows.padding_row)
        successors = np.array([*step.tokens[1:], 0])
        successors[list(step.next_tokens)] = list(step.next_tokens.values())
        drafts = step.drafts.counts if step.drafts else []
        run_places = np.cumsum(step.counts) - 1
        run_places[: len(drafts)] -= np.array(drafts, int)
        columns = StoreColumns(
            rows=batch.rows,
            shift_rows=[] if batch.shift_rows is None else batch.shift_rows,
            run_rows=step.rows,
            positions=batch.positions,
            successors=successors,
            run_places=run_places,
            run_has_drafts=[count > 0 for count in drafts],
        )
        self.model.store(columns, partial(self._add_sampled, step.sampled, sampled), hidden)

    def _pass(self, step: Step, drafts: Drafts, runs: slice, ahead: int) -> None:
        rows = np.array(step.rows[runs])
        latest = np.array(step.starts[runs]) + ahead  # the position of the token that it begins with
        self.model.draft(
            PassColumns(
                rows=rows,
                shift_rows=np.where(drafts.unsettled[runs], rows, self._rows.padding_row),
                positions=latest if self.model.spec.block else latest - 1,
                links=rows * CHAIN + ahead,
                sampling=self._sampler.columns(rows, latest + 1),
            )
        )

    def _add_sampled(self, places: list[int], sampled: Sampled | None, successors: torch.Tensor) -> None:
        """Only rank 0 has sampled."""
        if sampled and len(places) == len(successors):
            successors.copy_(sampled.tokens)
        elif sampled:
            successors[upload(self._device, places)[0]] = sampled.tokens
        if places:
            self._group.broadcast(successors)
