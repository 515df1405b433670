"""The resized images that a model's requests hold, and the latest others, which a chat's next turn will send again."""

import itertools
import threading
import weakref
from collections import OrderedDict, deque
from typing import Protocol

from smidgen.contracts.images import DropPixels, HoldPixels
from smidgen.engine.images.layouts import Grid
from smidgen.errors import Overloaded

HELD_BYTES = 2 * 2**30
_RECENT_BYTES = 256 * 2**20
_MOST_RECENT = 4096

_pixels_ids = itertools.count()


class Receiver(Protocol):
    def send(self, message: HoldPixels | DropPixels) -> None:
        """It must take no lock, since the garbage collector may call it anywhere."""


class ResizedImage:
    """An image as the model reads it. Workers hold its pixels for as long as this object lives."""

    def __init__(self, key: bytes, grid: Grid, rgb: bytes) -> None:
        self.pixels_id = next(_pixels_ids)
        self.key = key
        self.grid = grid
        self.rgb = rgb
        self._holders = weakref.WeakSet[Receiver]()
        self._lock = threading.Lock()

    def send_to(self, workers: Receiver) -> None:
        """Unless they have it."""
        with self._lock:
            if workers not in self._holders:
                self._holders.add(workers)
                workers.send(HoldPixels(self.pixels_id, self.rgb))
                weakref.finalize(self, workers.send, DropPixels(self.pixels_id))

    def __deepcopy__(self, memo: object) -> "ResizedImage":
        """A hook may copy its request."""
        return self


class ImageStore:
    """For any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._alive = weakref.WeakValueDictionary[bytes, ResizedImage]()
        self._alive_bytes = 0
        self._freed = deque[int]()  # sizes that have yet to be taken off; the garbage collector may add one anywhere
        self._recent = OrderedDict[bytes, ResizedImage]()
        self._recent_bytes = 0

    def __contains__(self, image: ResizedImage) -> bool:
        return self._alive.get(image.key) is image

    def find(self, key: bytes) -> ResizedImage | None:
        with self._lock:
            image = self._alive.get(key)
            if image:
                self._remember(image)
            return image

    def add(self, image: ResizedImage) -> ResizedImage:
        """Or the same image, if another request has added it meanwhile."""
        with self._lock:
            if other := self._alive.get(image.key):
                return other
            while self._freed:
                self._alive_bytes -= self._freed.pop()
            if self._alive_bytes + len(image.rgb) > HELD_BYTES:
                raise Overloaded(f"the images of open requests fill their {HELD_BYTES >> 20} MiB; try again later")
            self._alive_bytes += len(image.rgb)
            weakref.finalize(image, self._freed.append, len(image.rgb))
            self._alive[image.key] = image
            self._remember(image)
            return image

    def clear(self) -> None:
        with self._lock:
            self._recent.clear()
            self._recent_bytes = 0

    def _remember(self, image: ResizedImage) -> None:
        if image.key not in self._recent:
            self._recent[image.key] = image
            self._recent_bytes += len(image.rgb)
        self._recent.move_to_end(image.key)
        while self._recent_bytes > _RECENT_BYTES or len(self._recent) > _MOST_RECENT:
            self._recent_bytes -= len(self._recent.popitem(last=False)[1].rgb)
