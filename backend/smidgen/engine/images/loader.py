"""Fetches, decodes and resizes a request's images, on threads of their own."""

import asyncio
import hashlib
import os
import reprlib
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

from smidgen.contracts.config import ModelConfig
from smidgen.engine.images import decoding, resizing, sources
from smidgen.engine.images.layouts import Grid, Layout
from smidgen.engine.images.store import ImageStore, ResizedImage
from smidgen.errors import InvalidRequest

# Shared by all models. Their number bounds the memory of images that are not resized yet.
_decoders = ThreadPoolExecutor(4, "smidgen-decoding")
_fetchers = ThreadPoolExecutor(16, "smidgen-fetching")


class _Tally:
    """The tokens of one request's images, so that none is decoded which could not fit the context."""

    def __init__(self, context: int) -> None:
        self._context = context
        self._tokens = 0
        self._lock = threading.Lock()

    def add(self, grid: Grid) -> None:
        with self._lock:
            self._tokens += grid.rows * grid.columns
            if self._tokens >= self._context:
                raise InvalidRequest(
                    f"with it the prompt has over {self._tokens} tokens, and max_context is {self._context}. "
                    "Send fewer or smaller images"
                )


class ImageLoader:
    def __init__(self, layout: Layout, config: ModelConfig) -> None:
        self.store = ImageStore()
        self._layout = layout
        self._config = config

    async def load(self, given: Sequence[object], setting: object, context: int) -> list[ResizedImage]:
        """Images share what is cached only within one `setting`. The first failure ends them all."""
        if len(given) > self._config.max_images:
            raise InvalidRequest(f"the request has {len(given)} images, and max_images is {self._config.max_images}")
        salt = hashlib.sha256(repr(setting).encode()).digest()
        tally = _Tally(context)

        async def load_one(number: int, source: object) -> ResizedImage:
            if isinstance(source, ResizedImage) and source in self.store:
                return source
            if sources.is_url(source):
                work = _fetchers.submit(self._fetched, str(source), salt, tally)
            else:
                work = _decoders.submit(self._resized, source, salt, tally)
            try:
                return await asyncio.wrap_future(work)
            except InvalidRequest as error:
                raise InvalidRequest(f"image {number} of {len(given)}: {error}") from None

        tasks = [asyncio.ensure_future(load_one(number, source)) for number, source in enumerate(given, 1)]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def _fetched(self, url: str, salt: bytes, tally: _Tally) -> ResizedImage:
        """It waits for a decoder, so that few fetched files are held at once."""
        data = sources.fetch(url, self._config.image_hosts)
        return _decoders.submit(self._resized, data, salt, tally).result()

    def _resized(self, source: object, salt: bytes, tally: _Tally) -> ResizedImage:
        most_pixels = self._config.max_image_pixels
        if isinstance(source, Image.Image):
            decoding.check_size(source, most_pixels)
            image = decoding.upright_rgb(source.copy())
            data = b"%dx%d:" % image.size + image.tobytes()
        elif isinstance(source, str | bytes | os.PathLike):
            data = sources.read(source)
            image = decoding.opened(data, most_pixels)
        else:
            kinds = "bytes, base64, a URL, a Path or a PIL image"
            raise InvalidRequest(f"it must be {kinds}, not {reprlib.repr(type(source).__name__)}")
        tally.add(self._layout.grid(image.height, image.width))  # turning it leaves the count as it is
        key = hashlib.sha256(salt + data).digest()
        if known := self.store.find(key):
            return known
        image = decoding.upright_rgb(image)
        grid = self._layout.grid(image.height, image.width)
        spec = self._layout.spec
        image = resizing.resized(image, grid.columns * spec.token_side, grid.rows * spec.token_side, spec.resample)
        return self.store.add(ResizedImage(key, grid, image.tobytes()))
