"""The vision tower with its cache, on rank 0."""

import contextlib
from collections.abc import Hashable

import numpy as np
import torch
from torch import nn
from torch.nn.attention import sdpa_kernel

from smidgen.contracts.images import DropPixels, HoldPixels, PromptImage
from smidgen.model.vision.spec import OWN_WORKSPACE_BYTES, VisionSpec
from smidgen.ops.block_attention import ANY_LENGTH
from smidgen.runner.images.adapters import TowerAdapters


class EncoderCache:
    """Images' features, end to end in one ring, so that its memory is fixed. The oldest make way.

    An unfinished one moves to the host: prompts take turns, so it would be encoded again for each of its chunks.
    """

    def __init__(self, ring: torch.Tensor) -> None:
        self._ring = ring
        self._held: dict[Hashable, slice] = {}
        self._next = 0
        self.unfinished: dict[Hashable, int] = {}  # those of which a prompt has read only a part, with their pixels_id
        self._on_host: dict[Hashable, torch.Tensor] = {}

    def get(self, key: Hashable) -> torch.Tensor | None:
        return self._ring[self._held[key]] if key in self._held else self._on_host.get(key)

    def put(self, key: Hashable, features: torch.Tensor) -> torch.Tensor:
        start = self._next if self._next + len(features) <= len(self._ring) else 0
        self._next = end = start + len(features)
        for other in [other for other, held in self._held.items() if held.start < end and start < held.stop]:
            evicted = self._held.pop(other)
            if other in self.unfinished:
                self._on_host[other] = self._ring[evicted].to("cpu", copy=True)
        self._held[key] = slice(start, end)
        return self._ring[start:end].copy_(features)

    def finish(self, key: Hashable) -> None:
        self.unfinished.pop(key, None)
        self._on_host.pop(key, None)


class ImageEncoder:
    def __init__(self, spec: VisionSpec, tower: nn.Module, cache_tokens: int) -> None:
        self.tower = tower
        self.nbytes = sum(parameter.nbytes for parameter in tower.parameters())
        self._pixels: dict[int, bytes] = {}  # by pixels_id
        self.adapters = TowerAdapters(tower)
        self._spec = spec
        like = next(tower.parameters())
        self.device = like.device
        self._dtype = like.dtype
        self._mean, self._std = torch.tensor([spec.mean, spec.std], dtype=torch.float32, device=like.device)
        self._cache = EncoderCache(like.new_empty(cache_tokens, *spec.feature_shape))

    def note(self, message: HoldPixels | DropPixels) -> None:
        if isinstance(message, HoldPixels):
            self._pixels[message.pixels_id] = message.rgb
        else:
            del self._pixels[message.pixels_id]
            for key, pixels_id in list(self._cache.unfinished.items()):
                if pixels_id == message.pixels_id:  # its request was aborted
                    self._cache.finish(key)

    def features(self, image: PromptImage, row: int, tokens: slice) -> torch.Tensor:
        """Of those tokens, for the request in that row. They last only until the next call, and may be on the host."""
        adapter = self.adapters.of_row(row)
        key = image.key, adapter.adapter_id if adapter else None
        features = self._cache.get(key)
        if features is None:
            with adapter.applied() if adapter else contextlib.nullcontext():
                encoded = self.encode(self._pixels[image.pixels_id], image.rows, image.columns)
            features = self._cache.put(key, encoded)
        if tokens.stop < image.tokens:
            self._cache.unfinished[key] = image.pixels_id
        else:
            self._cache.finish(key)
        return features[tokens]

    def encode(self, rgb: bytes, rows: int, columns: int) -> torch.Tensor:
        """torch keeps what it has freed, in blocks of the old sizes, so a large image and the steps take turns."""
        is_large = self._spec.workspace_bytes(rows * columns, self._dtype) > OWN_WORKSPACE_BYTES
        if is_large:
            torch.cuda.empty_cache()
        features = self._run_tower(rgb, rows, columns)
        if is_large:
            torch.cuda.empty_cache()
        return features

    def _run_tower(self, rgb: bytes, rows: int, columns: int) -> torch.Tensor:
        side = self._spec.images.token_side
        colours = np.frombuffer(rgb, np.uint8).reshape(rows * side, columns * side, 3)
        image = torch.tensor(colours).to(self.device).float()
        with sdpa_kernel(ANY_LENGTH):
            return self.tower(image.mul_(self._spec.rescale).sub_(self._mean).div_(self._std))
