from functools import cached_property

from smidgen.ops import layer
from smidgen.ops.acceptance import ACCEPT
from smidgen.ops.matmuls import Matmuls
from smidgen.ops.sampling import SAMPLE
from smidgen.ops.selection import REFERENCE, Run
from smidgen.ops.selector import Rules, Selector
from smidgen.ops.target import Target
from smidgen_kernels.activation.reference import Activation


class Ops:
    """One model's operations, each bound to a kernel. Their signatures are those of the references."""

    def __init__(self, target: Target, shape: layer.LayerShape, vocab_size: int, rules: Rules | None = None) -> None:
        self.target, self._shape = target, shape
        self._selector = Selector(target, rules)
        self.add_norm = self._selector.choose(layer.NORM, shape)
        self.rope_and_store = self._selector.choose(layer.ROPE, shape)
        self.attention = self._selector.choose(layer.ATTENTION, shape)
        self.rope_and_attend: Run | None = None  # both in one kernel, for a batch with distinct rows
        if self.kernels["attention"] == "gluon" and self.kernels["rope"] != REFERENCE and layer.can_fuse_rope(shape):
            self.rope_and_attend = self._selector.fast(layer.ROPE_AND_ATTEND, shape, "with rope")
        self.sample = self._selector.choose(SAMPLE, vocab_size)
        self.matmuls = Matmuls(self._selector, self.activation)

    @cached_property
    def gather_columns(self) -> Run:
        return self._selector.choose(layer.GATHER, self._shape)

    @cached_property
    def accept(self) -> Run:
        return self._selector.choose(ACCEPT, None)

    def activation(self, activation: Activation, width: int) -> Run:
        """It takes x alone. `width` is that of the result."""
        run = self._selector.choose(layer.ACTIVATION, (activation, width), f"{activation} [{width}]")
        return lambda x: run(x, activation)

    @property
    def kernels(self) -> dict[str, str]:
        return {operation: "+".join(sorted(names)) for operation, names in self._selector.chosen.items()}

    @property
    def fallbacks(self) -> list[str]:
        return self._selector.fallbacks

    @property
    def self_test_seconds(self) -> float:
        return self._selector.test_seconds

    @property
    def compile_seconds(self) -> float:
        return self._selector.compile_seconds

    @property
    def fit_cuda_graphs(self) -> bool:
        """The reference attention reads lengths on the host, which a graph cannot record."""
        on_gpu = self.target.device.type == "cuda"
        return on_gpu and self.kernels[layer.ATTENTION.name] != REFERENCE and self.matmuls.fit_cuda_graphs
