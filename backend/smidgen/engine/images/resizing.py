"""Pillow's resizing, on several threads. It is most of the host's time for an image."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from PIL import Image

_BANDS = 4
_SHORTEST_SIDE = 512  # below this the threads gain nothing

_resizers = ThreadPoolExecutor(_BANDS, "smidgen-resizing")


def resized(image: Image.Image, width: int, height: int, resample: int) -> Image.Image:
    """Pillow resizes each row, and then each column, so bands of those give the very same pixels."""
    # Newer releases begin with the columns where those shrink much more, which rounds differently.
    may_begin_with_columns = image.height - height > max(2 * (image.width - width), 0)
    if may_begin_with_columns or min(image.size) < _SHORTEST_SIDE or min(width, height) < _BANDS:
        return image.resize((width, height), resample)
    image.load()  # once, and not in each thread
    narrowed = Image.new(image.mode, (width, image.height))
    result = Image.new(image.mode, (width, height))

    def resize_rows(band: tuple[int, int]) -> None:
        top, bottom = band
        rows = image.crop((0, top, image.width, bottom))
        narrowed.paste(rows.resize((width, rows.height), resample), (0, top))

    def resize_columns(band: tuple[int, int]) -> None:
        left, right = band
        columns = narrowed.crop((left, 0, right, narrowed.height))
        result.paste(columns.resize((columns.width, height), resample), (left, 0))

    for work, length in ((resize_rows, image.height), (resize_columns, width)):
        edges = (length * band // _BANDS for band in range(_BANDS + 1))
        list(_resizers.map(work, pairwise(edges)))
    return result
