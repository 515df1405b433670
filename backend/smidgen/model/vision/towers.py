"""transformers' vision towers and projectors, behind one call: a resized image in, its tokens' features out.

Their processors' other steps, which only scale and rearrange, are done here on the device. On the host they would
take longer than the tower.
"""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoConfig, AutoModel

from smidgen.model.vision.spec import VisionSpec


class Tower(nn.Module):
    """Its modules have the names that transformers gives them. It imports only its own family's."""

    def __init__(self, spec: VisionSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        """From normalized [height, width, 3] to [tokens, *feature_shape]."""
        raise NotImplementedError


class _Qwen(Tower):
    """Qwen3.5's tower is Qwen3-VL's, without the deepstack."""

    def __init__(self, spec: VisionSpec, config: Any) -> None:
        from transformers import Qwen3VLVisionConfig, Qwen3VLVisionModel

        super().__init__(spec)
        keys = {key: value for key, value in spec.config["vision_config"].items() if key != "model_type"}
        if not spec.deepstack:
            keys["deepstack_visual_indexes"] = []
        self.visual = Qwen3VLVisionModel._from_config(Qwen3VLVisionConfig(**keys), attn_implementation="sdpa")
        self.visual.patch_embed.forward = partial(_as_matmul, self.visual.patch_embed.proj)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        size = self.spec.patch_size
        merged = self.visual.spatial_merge_size
        rows, columns = (side // size for side in image.shape[:2])
        blocks = image.view(rows // merged, merged, size, columns // merged, merged, size, 3)
        patches = blocks.permute(0, 3, 1, 4, 6, 2, 5).reshape(rows * columns, 3, 1, size * size)
        output = self.visual(
            patches,
            grid_thw=torch.tensor([[1, rows, columns]], device=image.device),
            cu_seqlens=torch.tensor([0, len(patches)]),  # on the host, which reads it in every layer
        )
        return torch.stack([output.pooler_output, *output.deepstack_features], 1)


def _as_matmul(convolution: nn.Conv3d, patches: torch.Tensor) -> torch.Tensor:
    """cuDNN would make a plan for each size of image. An image is a video whose frames are all alike."""
    frames = patches.to(convolution.weight.dtype).expand(-1, -1, convolution.kernel_size[0], -1)
    return F.linear(frames.flatten(1), convolution.weight.flatten(1), convolution.bias)


class _Gemma3(Tower):
    def __init__(self, spec: VisionSpec, config: Any) -> None:
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        super().__init__(spec)
        config.vision_config.vision_use_head = False  # nothing reads its result
        self.vision_tower = AutoModel.from_config(config.vision_config, attn_implementation="sdpa")
        self.multi_modal_projector = Gemma3MultiModalProjector(config)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        states = self.vision_tower(pixel_values=image.permute(2, 0, 1)[None]).last_hidden_state
        return self.multi_modal_projector(states)[0, :, None]


class _Gemma4(Tower):
    def __init__(self, spec: VisionSpec, config: Any) -> None:
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder

        super().__init__(spec)
        self.vision_tower = AutoModel.from_config(config.vision_config, attn_implementation="sdpa")
        self.embed_vision = Gemma4MultimodalEmbedder(config.vision_config, config.text_config)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        states = self.vision_tower(*_placed_patches(image, self.spec.patch_size)).last_hidden_state
        return self.embed_vision(states)[:, None]


class _Gemma4Unified(Tower):
    def __init__(self, spec: VisionSpec, config: Any) -> None:
        from transformers.models.gemma4_unified.modeling_gemma4_unified import Gemma4UnifiedVisionEmbedder

        super().__init__(spec)
        self.embed_vision = Gemma4UnifiedVisionEmbedder(config.vision_config, config.text_config)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.embed_vision(*_placed_patches(image, self.spec.patch_size)).pooler_output[0, :, None]


class _Mistral3(Tower):
    def __init__(self, spec: VisionSpec, config: Any) -> None:
        from transformers.models.mistral3.modeling_mistral3 import Mistral3MultiModalProjector

        super().__init__(spec)
        self.vision_tower = AutoModel.from_config(config.vision_config, attn_implementation="sdpa")
        self.multi_modal_projector = Mistral3MultiModalProjector(config)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        sizes = [tuple(image.shape[:2])]
        states = self.vision_tower(image.permute(2, 0, 1)[None], image_sizes=sizes).last_hidden_state
        return self.multi_modal_projector(states[0], sizes)[:, None]


def _placed_patches(image: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A batch of one, row by row, with each patch's column and row. One image needs no padding."""
    rows, columns = (side // size for side in image.shape[:2])
    patches = image.view(rows, size, columns, size, 3).transpose(1, 2).reshape(1, rows * columns, -1)
    order = torch.arange(rows * columns, device=image.device)
    return patches, torch.stack((order % columns, order // columns), 1)[None]


# By model_type. The others are Qwen's.
_TOWERS = {"gemma3": _Gemma3, "gemma4": _Gemma4, "gemma4_unified": _Gemma4Unified, "mistral3": _Mistral3}


def empty_tower(spec: VisionSpec) -> Tower:
    """On the host, with weights that were never written, and so take no memory."""
    from transformers.initialization import no_init_weights

    # transformers' checks refuse some language models that we serve, so it is told only what a projector needs.
    others = ("text_config", "audio_config", "quantization_config")
    config = AutoConfig.for_model(
        **{key: copy.deepcopy(each) for key, each in spec.config.items() if key not in others}
    )
    config.text_config.hidden_size = spec.hidden_size
    config.text_config.rms_norm_eps = spec.config["text_config"].get("rms_norm_eps", 1e-6)
    with no_init_weights():
        return _TOWERS.get(spec.model_type, _Qwen)(spec, config).eval().requires_grad_(False)
