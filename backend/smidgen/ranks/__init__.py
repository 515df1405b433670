"""Workers that share a model: how they find each other, and what passes between them."""

from smidgen.ranks.distributed_group import DistributedGroup

__all__ = ["DistributedGroup"]
