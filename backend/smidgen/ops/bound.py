from functools import cached_property
from typing import cast

from smidgen.ops import layer
from smidgen.ops.linear import DENSE_MATMUL, INT_MATMUL, Linear, Matmul
from smidgen.ops.sampling import SAMPLE
from smidgen.ops.selection import REFERENCE, Run, Selector
from smidgen.ops.target import Target
from smidgen.weights import IntWeight, Weight


class Ops:
    """One model's operations, each bound to a kernel. Their signatures are those of the references."""

    def __init__(self, target: Target, shape: layer.LayerShape, vocab_size: int) -> None:
        self.target, self._shape = target, shape
        self._selector = Selector(target)
        self.add_rms_norm = self._selector.choose(layer.NORM, shape)
        self.rope_and_store = self._selector.choose(layer.ROPE, shape)
        self.attention = self._selector.choose(layer.ATTENTION, shape)
        self.sample = self._selector.choose(SAMPLE, vocab_size)

    @cached_property
    def gather_columns(self) -> Run:
        return self._selector.choose(layer.GATHER, self._shape)

    def silu_gate(self, width: int) -> Run:
        return self._selector.choose(layer.ACTIVATION, width, f"[{width}]")

    def linear(self, weight: Weight, gated: bool = False) -> Matmul:
        """x times the weight. With `gated`, its outputs are gate then up, and the result is silu(gate) * up."""
        silu_gate = self.silu_gate(weight.shape[0] // 2) if gated else None
        kind = f"{list(weight.shape)}{' gated' if gated else ''}"
        if isinstance(weight, IntWeight):
            kind += f", {weight.bits} bits in groups of {weight.group_size}"
            return cast(Matmul, self._selector.choose(INT_MATMUL, Linear(weight, silu_gate), kind))
        kind += f", {weight.values.dtype}"
        return cast(Matmul, self._selector.choose(DENSE_MATMUL, Linear(weight, silu_gate), kind))

    @property
    def kernels(self) -> dict[str, str]:
        return {operation: "+".join(sorted(names)) for operation, names in self._selector.chosen.items()}

    @property
    def fallbacks(self) -> list[str]:
        return self._selector.fallbacks

    @property
    def fit_cuda_graphs(self) -> bool:
        """The reference attention reads lengths on the host, which a graph cannot record."""
        return self.target.device.type == "cuda" and self.kernels[layer.ATTENTION.name] != REFERENCE
