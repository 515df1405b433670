"""The shapes of well-known models and the formats, for benchmarks on random weights."""

from typing import NamedTuple


class Shape(NamedTuple):
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    vocab_size: int
    experts: int = 0  # with any, it is a Mixtral

    @property
    def modules(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each linear layer in a block."""
        keys = self.kv_heads * self.hidden // self.heads
        mlps = [[f"block_sparse_moe.experts.{index}.w{part}" for part in (1, 3, 2)] for index in range(self.experts)]
        sizes = [(self.mlp, self.hidden), (self.mlp, self.hidden), (self.hidden, self.mlp)]
        return {
            "self_attn.q_proj": (self.hidden, self.hidden),
            "self_attn.k_proj": (keys, self.hidden),
            "self_attn.v_proj": (keys, self.hidden),
            "self_attn.o_proj": (self.hidden, self.hidden),
        } | {
            name: size
            for names in mlps or [["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]]
            for name, size in zip(names, sizes, strict=True)
        }


SHAPES = {
    "tiny": Shape(layers=2, hidden=256, mlp=512, heads=4, kv_heads=2, vocab_size=1024),
    "1b": Shape(layers=16, hidden=2048, mlp=8192, heads=32, kv_heads=8, vocab_size=128256),
    "8b": Shape(layers=32, hidden=4096, mlp=14336, heads=32, kv_heads=8, vocab_size=128256),
    "70b": Shape(layers=80, hidden=8192, mlp=28672, heads=64, kv_heads=8, vocab_size=128256),
    "llama2-70b": Shape(layers=80, hidden=8192, mlp=28672, heads=64, kv_heads=8, vocab_size=32000),
    "8x7b": Shape(layers=32, hidden=4096, mlp=14336, heads=32, kv_heads=8, vocab_size=32000, experts=8),
}


class EmbedderShape(NamedTuple):
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int


EMBEDDERS = {
    "qwen3-embedding-0.6b": EmbedderShape(
        layers=28, hidden=1024, mlp=3072, heads=16, kv_heads=8, head_size=128, vocab_size=151669
    ),
}

FORMAT_NAMES = ("gptq", "awq", "w4a16", "w8a8", "fp8", "fp8-block", "nvfp4", "mxfp4", "nf4", "bnb-int8")


class Scheme(NamedTuple):
    format: str = "gptq"
    # The rest are GPTQ's. AWQ and W4A16 take the group size too.
    bits: int = 4
    group_size: int = 128
    act_order: bool = False
    zero_points: bool = False
