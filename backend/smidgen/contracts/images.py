"""Images, as the engine and its worker speak of them."""

from dataclasses import dataclass, field
from typing import Literal

ImageFamily = Literal["qwen", "gemma3", "gemma4", "mistral3"]

TAKES_ONLY_TEXT = "this model takes only text"


@dataclass(frozen=True, kw_only=True)
class ImageSpec:
    """How a model's images are resized, and which tokens stand for them. Each token covers a square of pixels."""

    family: ImageFamily
    token_side: int  # in pixels
    most_pixels: int  # of one image, once it is resized
    least_pixels: int = 0  # a smaller image is enlarged
    longest_edge: int = 0
    resample: int  # Pillow's filter
    image_id: int
    opening_id: int | None = None  # where these two belong to the image, and are not the template's to write
    closing_id: int | None = None
    is_bidirectional: bool = False  # an image's tokens attend to each other, so one step must have them all

    @property
    def most_tokens(self) -> int:
        return max(self.most_pixels // self.token_side**2, 1)


@dataclass(frozen=True, kw_only=True)
class PromptImage:
    """An image's place in a prompt. Its tokens lie row by row."""

    pixels_id: int  # of its HoldPixels
    key: bytes  # a hash of its content, and of the tenant and the salt
    start: int
    rows: int
    columns: int
    has_row_ends: bool = False  # each row is followed by a token of text
    is_bidirectional: bool = False

    @property
    def tokens(self) -> int:
        """Those that the vision tower gives."""
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.rows * (self.columns + self.has_row_ends)


@dataclass(frozen=True)
class HoldPixels:
    """To rank 0, before the first request with that image. Later requests share them."""

    pixels_id: int  # never used twice
    rgb: bytes = field(repr=False)  # resized, row by row


@dataclass(frozen=True)
class DropPixels:
    """Once every request with that image has finished or was aborted."""

    pixels_id: int
