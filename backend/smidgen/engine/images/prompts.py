"""A prompt with images, from the request as it came to what the worker and the router are given."""

import functools
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from smidgen.contracts.config import ModelConfig
from smidgen.contracts.images import TAKES_ONLY_TEXT, PromptImage
from smidgen.contracts.messages import Ready
from smidgen.contracts.request import Request
from smidgen.contracts.tenant import current_tenant
from smidgen.engine.images.layouts import Layout, layout_for
from smidgen.engine.images.store import Receiver, ResizedImage
from smidgen.engine.siblings import shared_images
from smidgen.engine.text.tokenizer import Tokenizer
from smidgen.errors import CheckpointError, InvalidRequest

if TYPE_CHECKING:
    from smidgen.engine.images.loader import ImageLoader

log = logging.getLogger(__name__)

Tokenize = Callable[[Request], Awaitable[list[int]]]  # which also truncates and checks


class ImagePrompts:
    _layout: Layout  # these two only without a refusal
    _loader: "ImageLoader"

    def __init__(self) -> None:
        self.refusal: str | None = TAKES_ONLY_TEXT  # of any image

    def start(self, info: Ready, tokenizer: Tokenizer, config: ModelConfig) -> None:
        self.refusal = info.why_no_images
        if info.images is None:
            return
        from smidgen.engine.images.loader import ImageLoader  # late: only such a model needs Pillow

        try:
            self._layout = layout_for(info.images, tokenizer)
        except CheckpointError as error:
            self.refusal = f"this model is served for text only, since {error}"
            log.warning("Images will be refused: %s. text_only silences this.", self.refusal)
            return
        self._loader = ImageLoader(self._layout, config)
        self.refusal = None

    def close(self) -> None:
        if not self.refusal:
            self._loader.store.clear()

    async def prepared(self, request: Request, tokenize: Tokenize, context: int) -> Request:
        """A copy with resized images, and with their tokens among its `prompt_ids`. It may be prepared again."""
        images = await self._loaded(request, context)
        source = request.source()
        if isinstance(source, str):
            whole = request.sampling.replace(truncate_prompt_tokens=None)
            source = await tokenize(Request(self._layout.text(source), sampling=whole, is_chat=request.is_chat))
        ids, _ = self._layout.expanded(source, [image.grid for image in images])
        if len(await tokenize(Request(prompt_ids=ids, sampling=request.sampling))) < len(ids):
            raise InvalidRequest(f"a prompt with images cannot be truncated, and this one has {len(ids)} tokens")
        return replace(request.tokenized(ids), images=images)

    async def counted(self, request: Request, tokenize: Callable[[str], Awaitable[list[int]]], most: int) -> list[int]:
        """The tokens of a prompt that need not fit the context. Its images may have `most`."""
        images = await self._loaded(request, most)
        ids = await tokenize(self._layout.text(request.prompt or ""))
        return self._layout.expanded(ids, [image.grid for image in images])[0]

    def placed(self, prepared: Request) -> tuple[PromptImage, ...]:
        images = _resized(prepared)
        _, starts = self._layout.expanded(prepared.prompt_ids or [], [image.grid for image in images])
        return tuple(
            PromptImage(
                pixels_id=image.pixels_id,
                key=image.key,
                start=start,
                rows=image.grid.rows,
                columns=image.grid.columns,
                has_row_ends=self._layout.has_row_ends,
                is_bidirectional=self._layout.spec.is_bidirectional,
            )
            for image, start in zip(images, starts, strict=True)
        )

    async def _loaded(self, request: Request, context: int) -> list[ResizedImage]:
        if self.refusal:
            raise InvalidRequest(f"the request has an image, but {self.refusal}")
        setting = current_tenant.get(), request.sampling.cache_salt
        load = functools.partial(self._loader.load, request.images, setting, context)
        return list(await shared_images(request.images, (self, setting), load))


def send_pixels(prepared: Request, workers: Receiver) -> None:
    for image in _resized(prepared):
        image.send_to(workers)


def ids_to_route_by(ids: list[int], images: tuple[PromptImage, ...]) -> list[int]:
    """Each image's first token gives way to a number that names its content."""
    if not images:
        return ids
    named = list(ids)
    for image in images:
        named[image.start] = int.from_bytes(image.key[:7])
    return named


def _resized(prepared: Request) -> list[ResizedImage]:
    return [image for image in prepared.images if isinstance(image, ResizedImage)]
