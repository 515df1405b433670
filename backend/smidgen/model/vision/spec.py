"""A model's vision tower, as the loader, the runner and the planner read it."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch

from smidgen.checkpoint.tensors import Tensors
from smidgen.contracts.images import ImageSpec

OWN_WORKSPACE_BYTES = 2**29
_PARTS = ("visual.", "vision_tower.", "multi_modal_projector.", "embed_vision.")
# Uploads and the releases of transformers differ in these.
_RESPELT = {".vision_model.": ".", "vision_embedder.": "embed_vision.", ".multimodal_embedder.": "."}
_VALUES_IN_A_WORD = 8  # of a packed weight, which mostly has 4 bits
_WIDTH_COPIES = 24  # attention rotates its queries and keys in float32
_MLP_COPIES = 4
_MASK_COPIES = 3
_FLOAT_PIXEL_BYTES = 3 * 3 * torch.float32.itemsize  # three copies of three colours


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    model_type: str
    config: dict[str, Any]  # config.json
    images: ImageSpec
    # A byte of colour c becomes (byte * rescale - mean[c]) / std[c].
    rescale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    patch_size: int
    tower_width: int
    tower_mlp_width: int
    has_mask: bool = False  # the tower builds one, of all its patches by all
    hidden_size: int  # the decoder's
    deepstack: int = 0  # after each of that many first layers, the decoder adds more features to an image's tokens
    rope_sections: tuple[int, int, int] | None = None  # M-RoPE: the pairs that turn by time, by row and by column
    bidirectional_layers: Literal["none", "windowed", "all"] = "none"
    pad_id: int | None = None  # stands for an image's tokens where those are looked up beside their embeddings

    @property
    def feature_shape(self) -> tuple[int, int]:
        """Of one token."""
        return 1 + self.deepstack, self.hidden_size

    def most_tokens(self, max_context: int) -> int:
        return min(self.images.most_tokens, max_context)

    def cache_tokens(self, mib: int, max_context: int, dtype: torch.dtype) -> int:
        """Of the encoder cache, in which the largest image always fits."""
        return max(mib * 2**20 // (math.prod(self.feature_shape) * dtype.itemsize), self.most_tokens(max_context))

    def cache_bytes(self, mib: int, max_context: int, dtype: torch.dtype) -> int:
        return self.cache_tokens(mib, max_context, dtype) * math.prod(self.feature_shape) * dtype.itemsize

    def reserved_bytes(self, max_context: int, dtype: torch.dtype, of_steps: int) -> int:
        """On a GPU, beyond the workspace of the steps, which a large image borrows."""
        largest = self.workspace_bytes(self.most_tokens(max_context), dtype)
        return max(min(largest, OWN_WORKSPACE_BYTES), largest - of_steps)

    def workspace_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        """For encoding one image, by a formula. Measuring the largest would add seconds to every start."""
        pixels = tokens * self.images.token_side**2
        patches = pixels // self.patch_size**2
        per_patch = max(_WIDTH_COPIES * self.tower_width, _MLP_COPIES * (self.tower_width + self.tower_mlp_width))
        values = patches * per_patch + _MASK_COPIES * patches**2 * self.has_mask
        values += 2 * tokens * math.prod(self.feature_shape)
        return values * dtype.itemsize + pixels * _FLOAT_PIXEL_BYTES


def plain_name(name: str) -> str:
    """Of a tower's tensor or module, however it is spelt."""
    name = name.removeprefix("model.")
    for spelling, plain in _RESPELT.items():
        name = name.replace(spelling, plain)
    return name


def tower_tensors(tensors: Tensors) -> dict[str, str]:
    """Their stored names, by their plain ones."""
    return {plain: name for name in tensors.names if (plain := plain_name(name)).startswith(_PARTS)}


def tower_bytes(tensors: Tensors, dtype: torch.dtype) -> int:
    """From the headers. A quantized tower is held dequantized."""
    values = 0
    for name in tower_tensors(tensors).values():
        is_packed = tensors.dtype(name) == torch.int32
        values += math.prod(tensors.shape(name)) * (_VALUES_IN_A_WORD if is_packed else 1)
    return values * dtype.itemsize
