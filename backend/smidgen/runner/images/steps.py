"""From the images in a step's prompts to what the decoder needs of them, on every rank."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from smidgen.contracts.images import PromptImage
from smidgen.contracts.step import Step
from smidgen.model.images import ImageBatch
from smidgen.model.vision.spec import VisionSpec
from smidgen.ops.block_attention import Block
from smidgen.ranks.group import Group
from smidgen.runner.images.encoder import ImageEncoder
from smidgen.runner.transfer import upload


class _Run(NamedTuple):
    row: int
    first: int  # its place in the step's tokens
    positions: range
    images: tuple[PromptImage, ...]  # all of its prompt's

    def places_of(self, positions: range) -> slice:
        moved = self.first - self.positions.start
        return slice(positions.start + moved, positions.stop + moved)

    def parts(self) -> Iterator[tuple[PromptImage, range]]:
        """The positions that it has of each image."""
        for image in self.images:
            if shared := range(max(image.start, self.positions.start), min(image.end, self.positions.stop)):
                yield image, shared


class _Wanted(NamedTuple):
    image: PromptImage
    row: int
    tokens: slice  # of the image's own


class Images:
    def __init__(self, spec: VisionSpec, encoder: ImageEncoder | None, group: Group, dtype: torch.dtype) -> None:
        self.spec = spec
        self.encoder = encoder  # only on rank 0
        self._group = group
        self._dtype = dtype
        self._offsets: dict[int, int] = {}  # the rows' rope offsets that are not 0

    @property
    def nbytes(self) -> int:
        return self.encoder.nbytes if self.encoder else 0

    def begin(self, step: Step, rope_offsets: torch.Tensor) -> ImageBatch | None:
        """None if the step has no token of an image."""
        if not (step.images or (step.admitted and self._offsets)):
            return None
        firsts = accumulate(step.counts, initial=0)
        runs = [
            _Run(row, first, range(start, start + count), step.images[row])
            for row, first, start, count in zip(step.rows, firsts, step.starts, step.counts, strict=False)
            if row in step.images
        ]
        if self.spec.rope_sections:
            self._move_offsets(step, runs, rope_offsets)
        return self._batch(runs, len(step.tokens))

    def _move_offsets(self, step: Step, runs: list[_Run], rope_offsets: torch.Tensor) -> None:
        """With M-RoPE an image takes fewer positions than tokens, so the text after it is moved back."""
        wanted = {admission.row: 0 for admission in step.admitted}
        for run in runs:
            wanted[run.row] = -sum(_saved(image) for image in run.images if image.end <= run.positions.stop)
        if changed := {row: offset for row, offset in wanted.items() if offset != self._offsets.get(row, 0)}:
            self._offsets = {row: offset for row, offset in (self._offsets | changed).items() if offset}
            rows, amounts = upload(self._group.device, list(changed), list(changed.values()))
            rope_offsets[rows] = amounts

    def _batch(self, runs: list[_Run], tokens: int) -> ImageBatch | None:
        spec = self.spec
        places: list[int] = []
        wanted: list[_Wanted] = []
        blocks: list[Block] = []
        for run in runs:
            for image, positions in run.parts():
                rows, columns = _cells(image, positions)
                is_own = columns < image.columns  # and not a row's end
                if not is_own.any():
                    continue
                indexes = (rows * image.columns + columns)[is_own]
                wanted.append(_Wanted(image, run.row, slice(indexes[0], indexes[-1] + 1)))
                places += (run.places_of(positions).start + is_own.nonzero()[0]).tolist()
                blocks.append(Block(places=run.places_of(positions), row=run.row, positions=positions))
        if not places:
            return None
        shifts = self._rope_shifts(runs, tokens).ravel() if spec.rope_sections else ()
        features = self._features(wanted, len(places))
        device_places, device_shifts = upload(self._group.device, places, shifts)
        return ImageBatch(
            places=device_places.long(),
            features=features,
            pad_id=spec.pad_id,
            rope_sections=spec.rope_sections,
            rope_shifts=device_shifts.view(tokens, 3) if spec.rope_sections else None,
            windowed_blocks=tuple(blocks) if spec.bidirectional_layers != "none" else (),
            full_blocks=tuple(blocks) if spec.bidirectional_layers == "all" else (),
        )

    def _features(self, wanted: list[_Wanted], count: int) -> torch.Tensor:
        features = torch.empty(count, *self.spec.feature_shape, dtype=self._dtype, device=self._group.device)
        if self.encoder:
            parts = features.split([each.tokens.stop - each.tokens.start for each in wanted])
            for part, (image, row, tokens) in zip(parts, wanted, strict=True):
                part.copy_(self.encoder.features(image, row, tokens))
        self._group.broadcast(features)
        return features

    def _rope_shifts(self, runs: list[_Run], tokens: int) -> np.ndarray:
        """From each token's position, with its row's offset, to its time, row and column."""
        shifts = np.zeros((tokens, 3), np.int32)
        for run in runs:
            positions = np.array(run.positions)
            moved = positions - sum(_saved(image) * (positions >= image.end) for image in run.images)
            true = moved[:, None].repeat(3, 1)
            for image, own in run.parts():
                corner = image.start - sum(_saved(other) for other in run.images if other.end <= image.start)
                rows, columns = _cells(image, own)
                within = slice(own.start - run.positions.start, own.stop - run.positions.start)
                true[within] = corner + np.stack((0 * rows, rows, columns), 1)
            shifts[run.places_of(run.positions)] = true - positions[:, None] - self._offsets.get(run.row, 0)
        return shifts


def _cells(image: PromptImage, positions: range) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of each."""
    return np.divmod(np.array(positions) - image.start, image.columns + image.has_row_ends)


def _saved(image: PromptImage) -> int:
    return image.tokens - max(image.rows, image.columns)
