"""All that the decoder needs to know of an architecture. The defaults are Llama's."""

from dataclasses import dataclass
from typing import Literal

from smidgen.model.rope import Rope
from smidgen.ops import Activation


@dataclass(frozen=True)
class Names:
    """What a checkpoint calls its modules."""

    head: str = "lm_head"
    root: str = "model"
    unused: tuple[str, ...] = ()  # prefixes of tensors that play no part in generating text
    # Under the root:
    embedding: str = "embed_tokens"
    position_embedding: str | None = None  # learned positions
    layers: str = "layers"
    final_norm: str = "norm"
    # Under a layer:
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one that fuses them
    qk_norms: tuple[str, str] | None = None
    output: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # or one, which has any gate's outputs first
    down: str = "mlp.down_proj"
    branch_norms: tuple[str, str] | None = None  # of attention's result and the MLP's, before they are added
    masks: tuple[str, ...] = ()  # buffers that old writers saved


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    top_k: int
    normalize: bool  # the chosen experts' shares add up to 1


@dataclass(frozen=True)
class LayerSpec:
    rope: Rope | None
    window: int | None
    mlp_width: int
    experts: ExpertsSpec | None


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    positions: int
    layers: tuple[LayerSpec, ...]
    activation: Activation
    attention_scale: float
    norm_eps: float
    is_tied: bool
    dtype: str | None
    names: tuple[Names, ...] = (Names(),)  # the namings that are in use; the checkpoint has one of them
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    biased: tuple[Literal["qkv", "output", "mlp"], ...] = ()
    qkv_by_kv_head: bool = False  # a fused qkv repeats (queries, key, value) for each KV head
    is_parallel: bool = False  # the MLP reads the layer's input, as attention does
    embedding_scale: float | None = None
    attention_cap: float | None = None
    logit_cap: float | None = None
    overflows_float16: bool = False

    @property
    def ropes(self) -> set[Rope]:
        return {layer.rope for layer in self.layers if layer.rope}

    @property
    def max_context(self) -> int:
        """With linear and yarn scaling, max_position_embeddings is often the length from before the scaling."""
        return max(self.positions, min((rope.stretched_context for rope in self.ropes), default=0))

    @property
    def short_context(self) -> int | None:
        """With longrope: a longer sequence is rotated differently, from its first token on."""
        longropes = (rope for rope in self.ropes if rope.rope_type == "longrope")
        return next((rope.original_max_position_embeddings for rope in longropes), None)
