"""The canonical forms of a linear layer's weight. Fusion and act-order are index operations on them."""

from collections.abc import Sequence
from typing import Any

from smidgen.weights.dense import DenseWeight
from smidgen.weights.floating import E2M1, E4M3, NF4, FloatWeight
from smidgen.weights.grouped import consecutive_groups, pack_codes, unpack_codes
from smidgen.weights.integer import IntWeight
from smidgen.weights.lora import Adapter, Lora
from smidgen.weights.metadata import Weight, WeightMetadata


def concat(parts: Sequence[Weight]) -> Weight | None:
    """One weight with the outputs of all, or None where no single weight can hold them."""
    if len(parts) == 1:
        return parts[0]
    kind: Any = type(parts[0])
    return kind.concat(parts) if all(type(part) is kind for part in parts) else None


__all__ = [
    "E2M1",
    "E4M3",
    "NF4",
    "Adapter",
    "DenseWeight",
    "FloatWeight",
    "IntWeight",
    "Lora",
    "Weight",
    "WeightMetadata",
    "concat",
    "consecutive_groups",
    "pack_codes",
    "unpack_codes",
]
