"""Changes to the logits that some requests ask for: bias, a least length, and the three penalties."""

from dataclasses import dataclass

import numpy as np
import torch

from smidgen.contracts.step import Admission
from smidgen.runner.transfer import float_bits, upload


@dataclass(frozen=True, kw_only=True)
class _RowPenalties:
    penalties: tuple[float, float, float] | None  # repetition, presence, frequency
    biased_tokens: np.ndarray
    biases: np.ndarray
    stop_ids: np.ndarray
    may_stop_from: int  # a position


def empty_counts(rows: int, vocab_size: int, device: torch.device) -> torch.Tensor:
    """For rows with penalties: twice the times that each token was generated, plus 1 if the prompt has it."""
    return torch.empty(rows, vocab_size, dtype=torch.int32, device=device)


class Penalties:
    def __init__(self, rows: int, vocab_size: int, device: torch.device) -> None:
        self._device = device
        self._by_row: dict[int, _RowPenalties] = {}
        self._last_biases: tuple[tuple[list[int], list[int]], list[torch.Tensor]] | None = None
        self._seen = empty_counts(rows, vocab_size, device)

    def admit(self, admission: Admission) -> None:
        sampling = admission.sampling
        row = admission.row
        penalties = (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
        penalized = penalties != (1, 0, 0)
        self._by_row.pop(row, None)
        self._last_biases = None
        if penalized or sampling.logit_bias or sampling.min_tokens:
            self._by_row[row] = _RowPenalties(
                penalties=penalties if penalized else None,
                biased_tokens=np.array(list(sampling.logit_bias), np.int32),
                biases=np.array(list(sampling.logit_bias.values()), np.float32),
                stop_ids=np.array([token for token in admission.stop_ids if token < self._seen.shape[1]], np.int32),
                may_stop_from=admission.prompt_length + sampling.min_tokens,
            )
        if penalized:
            length = admission.prompt_length
            prompt, generated = upload(self._device, admission.tokens[:length], admission.tokens[length:])
            self._seen[row].zero_().index_fill_(0, prompt.long(), 1)
            self._seen[row].index_add_(0, generated, torch.full_like(generated, 2))

    def changes(self, row: int) -> bool:
        return row in self._by_row

    def apply(self, logits: torch.Tensor, rows: list[int], positions: list[int], inputs: torch.Tensor | None) -> None:
        """`positions` are those of the tokens about to be chosen. `inputs` are the tokens of a step with drafts."""
        if not self._by_row:
            return
        self._add_biases(logits, rows, positions)
        if penalized := self._penalized(rows):
            settings = np.array([self._by_row[rows[index]].penalties for index in penalized])
            indexes, seen_rows, bits = upload(
                self._device, penalized, [rows[index] for index in penalized], float_bits(settings.ravel())
            )
            repetition, presence, frequency = bits.view(torch.float32).view(-1, 3).split(1, 1)
            seen = self._seen[seen_rows]
            if inputs is not None:
                self._add_drafts(seen, penalized, rows, inputs)
            chosen = logits[indexes]
            repeated = torch.where(chosen > 0, chosen / repetition, chosen * repetition)
            chosen = torch.where(seen > 0, repeated, chosen)
            logits[indexes] = chosen.sub_(presence * (seen > 1)).sub_(frequency * (seen >> 1))

    def count(self, drawn: torch.Tensor, rows: list[int]) -> None:
        """Those that are negative do not stand."""
        if self._by_row and (penalized := self._penalized(rows)):
            indexes, seen_rows = upload(self._device, penalized, [rows[index] for index in penalized])
            tokens = drawn[indexes]
            places = tokens.clamp(min=0).add_(seen_rows, alpha=self._seen.shape[1])
            self._seen.view(-1).index_add_(0, places, (tokens >= 0).int(), alpha=2)  # a run may draw a token twice

    def _add_drafts(self, seen: torch.Tensor, penalized: list[int], rows: list[int], inputs: torch.Tensor) -> None:
        """A place counts the drafts up to its own as generated, since its token stands only if they do."""
        offsets = []
        drafts: list[int] = []
        first = 0
        for index, place in enumerate(penalized):
            if index == 0 or rows[place] != rows[place - 1]:
                first = place
            offsets += [index * seen.shape[1]] * (place - first)
            drafts += range(first + 1, place + 1)
        if drafts:
            device_offsets, places = upload(self._device, offsets, drafts)
            seen.view(-1).index_add_(0, device_offsets + inputs[places], torch.full_like(places, 2))

    def _penalized(self, rows: list[int]) -> list[int]:
        return [index for index, row in enumerate(rows) if row in self._by_row and self._by_row[row].penalties]

    def _add_biases(self, logits: torch.Tensor, rows: list[int], positions: list[int]) -> None:
        """Most steps have the same rows as the one before, and so the same biases."""
        too_short = [
            row
            for row, position in zip(rows, positions, strict=True)
            if row in self._by_row and position < self._by_row[row].may_stop_from
        ]
        if self._last_biases is None or self._last_biases[0] != (rows, too_short):
            self._last_biases = (rows, too_short), self._upload_biases(rows, set(too_short), logits.shape[1])
        if uploaded := self._last_biases[1]:
            logits.view(-1).index_add_(0, uploaded[0], uploaded[1].view(torch.float32))

    def _upload_biases(self, rows: list[int], too_short: set[int], width: int) -> list[torch.Tensor]:
        """Places in the logits and their amounts' bits, unless there are none."""
        places = []
        amounts = []
        for index, row in enumerate(rows):
            if own := self._by_row.get(row):
                banned = own.stop_ids[: None if row in too_short else 0]
                places += [index * width + tokens for tokens in (own.biased_tokens, banned)]
                amounts += [own.biases, np.full(len(banned), -np.inf)]
        if not any(map(len, places)):
            return []
        return upload(self._device, np.concatenate(places), float_bits(np.concatenate(amounts)))
