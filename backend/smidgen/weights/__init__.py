"""The canonical forms of a linear layer's weight. Fusion and act-order are index operations on them."""

from collections.abc import Sequence

from smidgen.weights.dense import DenseWeight
from smidgen.weights.integer import IntWeight

Weight = DenseWeight | IntWeight


def concat(parts: Sequence[Weight]) -> Weight | None:
    """One weight with the outputs of all, or None where no single weight can hold them."""
    if len(parts) == 1:
        return parts[0]
    if len(dense := [part for part in parts if isinstance(part, DenseWeight)]) == len(parts):
        return DenseWeight.concat(dense)
    if len(integer := [part for part in parts if isinstance(part, IntWeight)]) == len(parts):
        return IntWeight.concat(integer)
    return None


__all__ = ["DenseWeight", "IntWeight", "Weight", "concat"]
