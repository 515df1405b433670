"""A step's images in memory whose address a graph keeps."""

import torch

from smidgen.model.images import ImageBatch
from smidgen.model.vision.spec import VisionSpec

_SIZES = 4


def image_graph_sizes(piecewise_sizes: list[int]) -> list[int]:
    """Images have graphs of their own, so that text pays nothing for them. A few suffice: padding costs little."""
    most = piecewise_sizes[-1]
    return sorted(
        {next(size for size in piecewise_sizes if size * _SIZES >= most * part) for part in range(1, _SIZES + 1)}
    )


class ImageInputs:
    def __init__(self, spec: VisionSpec, tokens: int, dtype: torch.dtype, device: torch.device) -> None:
        self._spec = spec
        self._places = torch.zeros(tokens, dtype=torch.int64, device=device)
        self._features = torch.zeros(tokens, *spec.feature_shape, dtype=dtype, device=device)
        self._rope_shifts = torch.zeros(tokens, 3, dtype=torch.int32, device=device)

    def to_record(self, size: int) -> ImageBatch:
        return ImageBatch(
            places=self._places[:size],
            features=self._features[:size],
            pad_id=self._spec.pad_id,
            rope_sections=self._spec.rope_sections,
            rope_shifts=self._rope_shifts[:size] if self._spec.rope_sections else None,
        )

    def fill(self, images: ImageBatch) -> None:
        """The spare entries repeat the last one, which then is written to its place several times."""
        count = len(images.places)
        for kept, given in ((self._places, images.places), (self._features, images.features)):
            kept[:count] = given
            kept[count:] = given[-1]
        if images.rope_shifts is not None:
            self._rope_shifts.zero_()[: len(images.rope_shifts)] = images.rope_shifts
