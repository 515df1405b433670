"""Generation without a server: the worker's client, and text in and out. Nothing here touches a device."""

from smidgen.engine.engine import Engine

__all__ = ["Engine"]
