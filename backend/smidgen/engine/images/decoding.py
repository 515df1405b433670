"""From an image's bytes to RGB pixels, as transformers' `load_image` gives them."""

import contextlib
import io
import warnings
from collections.abc import Iterator

from PIL import ExifTags, Image

from smidgen.errors import InvalidRequest

# Pillow reads dozens more, some through other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_LONGEST_SIDE = 2**16  # resizing takes memory by the side, however thin the image
# By the rotation tag. Pillow's exif_transpose also writes the other tags anew, and fails on some cameras' odd ones.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# max_image_pixels takes the place of Pillow's own limit.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def opened(data: bytes, most_pixels: int) -> Image.Image:
    """Only its header is read."""
    with _refusing_damage():
        try:
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
        except Image.UnidentifiedImageError:
            raise InvalidRequest("it is not a JPEG, PNG, WebP, GIF or BMP file") from None
        except Image.DecompressionBombError:
            raise InvalidRequest(f"it has more pixels than max_image_pixels, which is {most_pixels}") from None
    check_size(image, most_pixels)
    return image


def check_size(image: Image.Image, most_pixels: int) -> None:
    width, height = image.size
    if width * height > most_pixels:
        raise InvalidRequest(f"it has {width} by {height} pixels, and max_image_pixels is {most_pixels}")
    if not 0 < min(width, height) <= max(width, height) <= _LONGEST_SIDE:
        raise InvalidRequest(f"it has {width} by {height} pixels, and a side must have 1 to {_LONGEST_SIDE}")


def upright_rgb(image: Image.Image) -> Image.Image:
    """Of its first frame. It may change `image`. Transparency is dropped, so the colours beneath it show."""
    with _refusing_damage():
        image.load()
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        image.info.clear()  # or it could be turned twice, and Pillow would warn of some palettes' transparency
        if turn is not None:
            image = image.transpose(turn)
        return image if image.mode == "RGB" else image.convert("RGB")


@contextlib.contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except InvalidRequest:
        raise
    except Exception as error:  # damaged files raise errors of every type
        raise InvalidRequest(f"it is damaged: {str(error) or type(error).__name__:.200}") from None
