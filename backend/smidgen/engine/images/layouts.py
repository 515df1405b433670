"""Each family's size for an image, by the rule of its processor in transformers, and the tokens that stand for it."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from smidgen.contracts.images import ImageSpec
from smidgen.engine.text.tokenizer import Tokenizer
from smidgen.errors import CheckpointError, InvalidRequest


class Grid(NamedTuple):
    """In tokens."""

    rows: int
    columns: int


class Layout:
    """A prompt has one placeholder for each image, which gives way to that image's tokens."""

    has_row_ends: ClassVar[bool] = False

    def __init__(self, spec: ImageSpec, tokenizer: Tokenizer) -> None:
        self.spec = spec
        self._opening = [] if spec.opening_id is None else [spec.opening_id]
        self._closing = [] if spec.closing_id is None else [spec.closing_id]
        self._placeholder = self._placeholder_id()
        self._spelling = tokenizer.token_name(self._placeholder)
        if tokenizer.added_ids.get(self._spelling) != self._placeholder:
            raise CheckpointError(f"its tokenizer has no added token {self._placeholder}, which stands for an image")

    def grid(self, height: int, width: int) -> Grid:
        try:
            grid = Grid(*(pixels // self.spec.token_side for pixels in self._size(height, width)))
        except ValueError:
            grid = Grid(0, 0)
        if not 0 < grid.rows * grid.columns <= self.spec.most_tokens:
            raise InvalidRequest(f"it has {width} by {height} pixels, which is too thin for this model")
        return grid

    def text(self, prompt: str) -> str:
        """As it is to be tokenized."""
        return prompt

    def expanded(self, ids: list[int], grids: Sequence[Grid]) -> tuple[list[int], list[int]]:
        """With the position of each image's first own token. An image whose tokens are there already keeps them."""
        result: list[int] = []
        starts = []
        done = 0
        for grid in grids:
            try:
                found = ids.index(self._placeholder, done)
            except ValueError:
                raise self._mismatch(len(grids), "fewer") from None
            tokens = self._tokens(grid)
            first = found - tokens.index(self._placeholder)
            is_expanded = first >= done and ids[first : first + len(tokens)] == tokens
            result += ids[done : first if is_expanded else found]
            starts.append(len(result) + len(self._opening))
            result += tokens
            done = first + len(tokens) if is_expanded else found + 1
        if self._placeholder in ids[done:]:
            raise self._mismatch(len(grids), "more")
        return result + ids[done:], starts

    def _placeholder_id(self) -> int:
        return self.spec.image_id

    def _size(self, height: int, width: int) -> tuple[int, int]:
        raise NotImplementedError

    def _tokens(self, grid: Grid) -> list[int]:
        return self._opening + [self.spec.image_id] * (grid.rows * grid.columns) + self._closing

    def _mismatch(self, images: int, comparison: str) -> InvalidRequest:
        return InvalidRequest(
            f"the prompt must have one {self._spelling} for each image, and has {comparison} than {images}"
        )


class _Qwen(Layout):
    def _size(self, height: int, width: int) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        spec = self.spec
        return smart_resize(height, width, spec.token_side, spec.least_pixels, spec.most_pixels)


class _Gemma3(Layout):
    def text(self, prompt: str) -> str:
        """The blank lines join any that are beside them, in one token."""
        return prompt.replace(self._spelling, f"\n\n{self._spelling}\n\n")

    def _placeholder_id(self) -> int:
        return self._opening[0]

    def _size(self, height: int, width: int) -> tuple[int, int]:
        return self.spec.longest_edge, self.spec.longest_edge


class _Gemma4(Layout):
    def _size(self, height: int, width: int) -> tuple[int, int]:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        return get_aspect_ratio_preserving_size(height, width, self.spec.token_side, self.spec.most_tokens, 1)


class _Mistral3(Layout):
    has_row_ends = True

    def __init__(self, spec: ImageSpec, tokenizer: Tokenizer) -> None:
        super().__init__(spec, tokenizer)
        try:
            self._row_end = tokenizer.added_ids["[IMG_BREAK]"]
            self._last_row_end = tokenizer.added_ids["[IMG_END]"]
        except KeyError as error:
            raise CheckpointError(f"its tokenizer lacks the token {error}") from None

    def _size(self, height: int, width: int) -> tuple[int, int]:
        from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

        shaped = np.broadcast_to(0, (height, width, 3))
        return get_resize_output_image_size(shaped, self.spec.longest_edge, self.spec.token_side, "channels_last")

    def _tokens(self, grid: Grid) -> list[int]:
        rows = ([self.spec.image_id] * grid.columns + [self._row_end]) * grid.rows
        return [*rows[:-1], self._last_row_end]


_LAYOUTS = {"qwen": _Qwen, "gemma3": _Gemma3, "gemma4": _Gemma4, "mistral3": _Mistral3}


def layout_for(spec: ImageSpec, tokenizer: Tokenizer) -> Layout:
    layout = _LAYOUTS[spec.family](spec, tokenizer)
    try:
        layout.grid(spec.token_side, spec.token_side)  # its import must not wait for the first image
    except (ImportError, InvalidRequest) as error:
        raise CheckpointError(f"the installed transformers cannot size its images: {error}") from None
    return layout
