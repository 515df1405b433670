"""Which of the namings in use a checkpoint has. If none, the first, which an error will then name."""

from smidgen.checkpoint import Checkpoint
from smidgen.model.spec import ModelSpec, Names

# Writers keep Mixtral's own names, or take those that transformers has in memory, which are also Qwen's.
EXPERT_BLOCKS = ("mlp", "block_sparse_moe")
EXPERT_MODULES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


def names_in(checkpoint: Checkpoint, spec: ModelSpec) -> Names:
    return next((each for each in spec.names if checkpoint.holds(f"{each.root}.{each.final_norm}")), spec.names[0])


def layer_prefixes(spec: ModelSpec, names: Names) -> list[str]:
    return [f"{names.root}.{names.layers}.{index}" for index in range(len(spec.layers))]


def embedding_source(checkpoint: Checkpoint, names: Names, is_tied: bool) -> str:
    """Of two tied tensors, a writer may have kept either, or both."""
    own = f"{names.root}.{names.embedding}"
    return names.head if is_tied and not checkpoint.holds(own) and checkpoint.holds(names.head) else own


def expert_block(checkpoint: Checkpoint, layer: str) -> str:
    blocks = [f"{layer}.{name}" for name in EXPERT_BLOCKS]
    return next((block for block in blocks if checkpoint.holds(f"{block}.gate")), blocks[0])


def stacked_experts(checkpoint: Checkpoint, block: str) -> tuple[str, str] | None:
    """The tensors of gate and up, and of down, where each holds all the experts."""
    names = f"{block}.experts.gate_up_proj", f"{block}.experts.down_proj"
    return names if names[0] in checkpoint.tensors else None


def expert_modules(checkpoint: Checkpoint, block: str) -> tuple[str, str, str]:
    """Gate, up and down."""
    held = (each for each in EXPERT_MODULES if checkpoint.holds(f"{block}.experts.0.{each[0]}"))
    return next(held, EXPERT_MODULES[0])
