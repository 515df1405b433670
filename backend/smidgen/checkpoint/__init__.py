"""Files on disk to canonical weights, with one reader for each format."""

from smidgen.checkpoint.reader import Checkpoint

__all__ = ["Checkpoint"]
