"""What a prompt's images mean for its chunks and for the names of its pages."""

from collections.abc import Sequence

from smidgen.contracts.images import PromptImage


def chunk_end(images: Sequence[PromptImage], start: int, wanted_end: int, furthest_end: int) -> int:
    """An image whose tokens attend to each other is taken whole, or left for the next step."""
    for image in images:
        if image.is_bidirectional and image.start < wanted_end < image.end:
            return image.end if image.end <= furthest_end else max(image.start, start)
    return wanted_end


def keys_between(images: Sequence[PromptImage], start: int, end: int) -> bytes:
    """Of the images that begin there. All of one size have the same tokens, so those cannot name a page."""
    return b"".join(b"%d:%b" % (image.start, image.key) for image in images if start <= image.start < end)
