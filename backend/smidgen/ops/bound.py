"""The operations that any model has. A mixer binds its own through `Ops.selector`."""

from functools import cached_property

from smidgen.ops.acceptance import ACCEPT
from smidgen.ops.activation import ACTIVATION
from smidgen.ops.matmuls import Matmuls
from smidgen.ops.norm import GATHER, NORM, NormShape
from smidgen.ops.sampling import SAMPLE
from smidgen.ops.selection import Run
from smidgen.ops.selector import Selector
from smidgen_kernels.activation.reference import Activation


class Ops:
    """One model's operations, each bound to a kernel. Their signatures are those of the references."""

    def __init__(self, selector: Selector, norm: NormShape, vocab_size: int) -> None:
        self.selector = selector
        self.target = selector.target
        self.norm_shape = norm
        self.add_norm = selector.choose(NORM, norm)
        self.sample = selector.choose(SAMPLE, vocab_size)
        self.matmuls = Matmuls(selector, self.activation)

    @cached_property
    def gather_columns(self) -> Run:
        return self.selector.choose(GATHER, self.norm_shape)

    @cached_property
    def accept(self) -> Run:
        return self.selector.choose(ACCEPT, None)

    def activation(self, activation: Activation, width: int) -> Run:
        """It takes x alone. `width` is that of the result."""
        run = self.selector.choose(ACTIVATION, (activation, width), f"{activation} [{width}]")
        return lambda x: run(x, activation)

    @property
    def kernels(self) -> dict[str, str]:
        return {operation: "+".join(sorted(names)) for operation, names in self.selector.chosen.items()}

    @property
    def fallbacks(self) -> list[str]:
        return self.selector.fallbacks

    @property
    def fit_cuda_graphs(self) -> bool:
        return self.target.device.type == "cuda" and self.selector.fits_cuda_graphs
