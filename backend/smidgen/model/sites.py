"""Tensor sites: how a part of a model declares its tensors. The loader reads them, and the planner sizes them.

A site gives the names and whole shapes that the checkpoint must have, and the part that one rank holds.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch

from smidgen.checkpoint import Axis
from smidgen.checkpoint.adapters.experts import ExpertModules
from smidgen.contracts.cache import PAGE_SIZE
from smidgen.model.rope import Rope
from smidgen.model.sharding import Shard, indices
from smidgen.ops import Activation, Norm, Target
from smidgen.ops.experts import Mixture

ReadTensor = Callable[[str, tuple[int, ...]], torch.Tensor]  # by its name and whole shape
NormKind = Literal["rms", "rms_plus_one", "layer"]
_SCRATCH_VALUES = 2**28
SMALL_DTYPE = torch.float32  # of norms and parameters: half precision would round away much of Gemma's 1 + weight


@dataclass(frozen=True)
class NormSpec:
    kind: NormKind = "rms"
    eps: float = 1e-6


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where a layer lies: in the checkpoint, in the model, and among the ranks."""

    prefix: str
    hidden_size: int
    norm: NormSpec
    shard: Shard
    holds: Callable[[str], bool]  # whether the checkpoint has a module or a tensor, where writers name it differently

    def name(self, module: str) -> str:
        return f"{self.prefix}.{module}" if self.prefix else module

    def first_held(self, spellings: tuple[str, ...]) -> str:
        """The whole name of a module or a tensor. If the checkpoint has none, the first, which an error will name."""
        names = [self.name(spelling) for spelling in spellings]
        return next(filter(self.holds, names), names[0])

    def norm_site(self, *modules: str, width: int | None = None) -> "NormSite":
        return NormSite(tuple(map(self.name, modules)), width or self.hidden_size, self.norm)

    def reading(self, modules: tuple[str, ...], parts: list[Axis], has_bias: bool) -> "ProjectionSite":
        """Modules that read the normed hidden state: one for each part, or one that has the parts end to end."""
        stored = parts if len(modules) > 1 else [Axis.join(parts)]
        linears = (
            LinearSite(name=self.name(module), outputs=outputs, inputs=self.hidden_size, has_bias=has_bias)
            for module, outputs in zip(modules, stored, strict=True)
        )
        return ProjectionSite(tuple(linears), after_norm=True)

    def writing(self, module: str, inputs: int, own_inputs: range, has_bias: bool) -> "ProjectionSite":
        """A module that writes the hidden state from the rank's own inputs."""
        linear = LinearSite(
            name=self.name(module),
            outputs=Axis(self.hidden_size),
            inputs=inputs,
            own_inputs=own_inputs,
            has_bias=has_bias,
        )
        return ProjectionSite((linear,))


@dataclass(frozen=True)
class NormSite:
    modules: tuple[str, ...]  # the weights of several are stacked
    width: int
    spec: NormSpec

    @property
    def parts(self) -> tuple[str, ...]:
        return ("weight", "bias") if self.spec.kind == "layer" else ("weight",)

    def load(self, read: ReadTensor) -> Norm:
        parts = {part: self._stacked(read, part) for part in self.parts}
        weight = parts["weight"] + 1 if self.spec.kind == "rms_plus_one" else parts["weight"]
        return Norm(weight, self.spec.eps, parts.get("bias"))

    def _stacked(self, read: ReadTensor, part: str) -> torch.Tensor:
        vectors = [read(f"{module}.{part}", (self.width,)) for module in self.modules]
        return (torch.stack(vectors) if len(vectors) > 1 else vectors[0]).to(SMALL_DTYPE)


@dataclass(frozen=True)
class RopeSite:
    """A table that is computed, not read. Layers that rotate alike share one."""

    rope: Rope | None
    head_size: int

    @property
    def rotated(self) -> int:
        return self.rope.rotated(self.head_size) if self.rope else 0

    def empty_table(self, max_context: int, short_context: int | None, device: torch.device) -> torch.Tensor:
        """With longrope, the rows of short sequences come before those of long ones."""
        short_rows = short_context if short_context and short_context < max_context else 0
        return torch.empty(short_rows + max_context, 2, self.rotated // 2, dtype=torch.float32, device=device)


@dataclass(frozen=True, kw_only=True)
class LinearSite:
    name: str
    outputs: Axis
    inputs: int
    own_inputs: range | None = None  # where the ranks divide them, and add their results up
    has_bias: bool = False

    @property
    def input_axis(self) -> Axis:
        return Axis(self.inputs, None if self.own_inputs is None else indices(self.own_inputs))


@dataclass(frozen=True)
class ProjectionSite:
    """Linear layers that share an input."""

    linears: tuple[LinearSite, ...]
    after_norm: bool = False
    is_exact: bool = False  # it stays as it is stored: no quantizing at load, and no lossy option
    takes_adapters: bool = True
    in_float32: bool = False  # its result is not rounded, unless its weights are quantized
    core_values: int = 0  # for each token: what the mixer's core allocates while this result is still held
    gives_logits: bool = False  # so it multiplies only the few tokens that draw, and not a whole step


@dataclass(frozen=True)
class MatrixSite:
    """A linear layer for kernels that read it in ways of their own. Whatever its format, it is held dequantized."""

    linear: LinearSite


@dataclass(frozen=True, kw_only=True)
class ScratchSite:
    """Working memory whose use grows with the context, so that no step at start-up can measure it. Layers share it."""

    per_token: int  # values, for each token of a step
    per_position: int  # or for each position of a context, in each head that is worked on
    heads: int

    def empty(self, target: Target, max_context: int, device: torch.device) -> torch.Tensor:
        """One head always fits. A GPU needs several at once to be busy."""
        head = self.per_position * (max_context + -max_context % PAGE_SIZE)
        heads = min(self.heads * head, _SCRATCH_VALUES) if target.device.type == "cuda" else 0
        return torch.empty(max(self.per_token * target.max_tokens, head, heads), dtype=target.dtype, device=device)


@dataclass(frozen=True, kw_only=True)
class MlpSite:
    """A rank takes a run of down's groups, wherever act-order has put their inputs, and the same outputs of up."""

    up: tuple[str, ...]  # gate and up; or one module, which has any gate's outputs first
    down: str
    hidden_size: int
    width: int
    columns: range
    activation: Activation
    has_bias: bool = False
    after_norm: bool = True  # nothing else reads its input, so the norm may write that in the order that it wants

    @property
    def halves(self) -> int:
        """How many times `width` the outputs before the activation are."""
        return 1 + self.activation.gated

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """Each module's whole outputs and inputs."""
        ups = dict.fromkeys(self.up, (self.width * self.halves // len(self.up), self.hidden_size))
        return ups | {self.down: (self.hidden_size, self.width)}


@dataclass(frozen=True, kw_only=True)
class ExpertsSite:
    name: str  # of what holds them
    mlps: tuple[MlpSite, ...]  # one for each of the rank's experts, or one whose tensors are stacks of them all
    routed: Mixture  # without any shared expert
    is_stacked: bool
    # The experts' routing reads these. They are sites of the layer too, by which they are sized.
    router_bias: "ParameterSite | None" = None
    expert_scales: "ParameterSite | None" = None
    shared: "SharedExpertSite | None" = None

    @property
    def count(self) -> int:
        return self.routed.experts

    @property
    def modules(self) -> ExpertModules:
        """As adapters know them."""
        mlp = self.mlps[0]
        return ExpertModules(
            name=self.name,
            count=self.count,
            hidden_size=mlp.hidden_size,
            width=mlp.width,
            is_gated=mlp.activation.gated,
            is_as_in_gpt_oss=mlp.has_bias,
        )

    def mixture(self, is_folded: bool) -> Mixture:
        if not is_folded:
            return self.routed
        assert self.shared
        ungated = len(self.shared.router.linears) == 1
        return replace(self.routed, experts=self.count + 1, top_k=self.routed.top_k + 1, shared=True, ungated=ungated)


@dataclass(frozen=True)
class SharedExpertSite:
    """An expert that every token takes. It has sites of its own, which `model.folding` may join to the routed ones."""

    mlp: MlpSite
    router: ProjectionSite  # the routed experts', with any gate of the shared one as one more output


@dataclass(frozen=True)
class ParameterSite:
    """A small tensor that is kept in float32. A rank holds some of its rows."""

    name: str
    rows: Axis
    row_shape: tuple[int, ...] = ()

    def load(self, read: ReadTensor) -> torch.Tensor:
        return read(self.name, (self.rows.length, *self.row_shape))[self.rows.indices].to(SMALL_DTYPE)


@dataclass(frozen=True)
class TableSite:
    """A dense matrix that every rank holds whole."""

    name: str
    rows: int
    width: int

    def load(self, read: ReadTensor, dtype: torch.dtype) -> torch.Tensor:
        return read(f"{self.name}.weight", (self.rows, self.width)).to(dtype)


@dataclass(frozen=True, kw_only=True)
class EmbeddingSite:
    """A further table with a row for each token. A rank holds those of its own tokens."""

    name: str
    vocab_size: int
    width: int
    tokens: range


@dataclass(frozen=True, kw_only=True)
class VocabularySite:
    """The embedding and the head."""

    embedding: str
    head: str
    stored_embedding: str  # of two tied tables, a writer may have kept either, or both
    has_stored_head: bool
    is_tied: bool
    vocab_size: int
    hidden_size: int
    tokens: range
    is_head_used: bool = True  # in a model that pools, the embedding only stands in for one

    @property
    def own_shape(self) -> tuple[int, int]:
        return len(self.tokens), self.hidden_size

    @staticmethod
    def embedding_dtype(stored: torch.dtype, computed: torch.dtype) -> torch.dtype:
        """Rows are widened after they are looked up, so the table never is."""
        return computed if stored.itemsize >= computed.itemsize else stored


TensorSite = (
    NormSite
    | ParameterSite
    | RopeSite
    | ScratchSite
    | MatrixSite
    | ProjectionSite
    | MlpSite
    | ExpertsSite
    | TableSite
    | EmbeddingSite
    | VocabularySite
)
