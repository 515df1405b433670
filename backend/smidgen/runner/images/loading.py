"""Gives a runner its images, or the reason why it has none."""

import logging
import math
from collections.abc import Callable

import torch

from smidgen.checkpoint import Checkpoint
from smidgen.contracts.config import ModelConfig
from smidgen.contracts.messages import Progress
from smidgen.errors import CheckpointError
from smidgen.model.vision.families import TextOnly
from smidgen.model.vision.loading import load_tower
from smidgen.model.vision.spec import VisionSpec
from smidgen.ranks.group import Group
from smidgen.runner.images.encoder import ImageEncoder
from smidgen.runner.images.steps import Images
from smidgen.runner.limits import StepLimits

log = logging.getLogger(__name__)

NO_ROOM = TextOnly.for_fault("its vision tower leaves too little memory for the KV cache; see max_image_tokens")
_WARM_UP_TOKENS = 256  # enough for the kernels that large images use


def with_room_for_an_image(limits: StepLimits, vision: VisionSpec | TextOnly) -> StepLimits:
    """An image whose tokens attend to each other must fit into one step, beside every stream's token."""
    if isinstance(vision, VisionSpec) and vision.images.is_bidirectional:
        return limits._replace(tokens=max(limits.tokens, limits.requests + vision.images.most_tokens))
    return limits


def load_images(
    vision: VisionSpec | TextOnly,
    config: ModelConfig,
    checkpoint: Checkpoint,
    *,
    group: Group,
    dtype: torch.dtype,
    max_context: int,
    report: Callable[[Progress], None],
) -> Images | TextOnly:
    encoder = None
    if isinstance(vision, VisionSpec) and group.rank == 0:
        report(Progress("loading the vision tower", 0, 1))
        try:
            cache_tokens = vision.cache_tokens(config.image_cache_mib, max_context, dtype)
            encoder = ImageEncoder(vision, load_tower(vision, checkpoint, dtype), cache_tokens)
            _warm_up(encoder, vision)
        except torch.OutOfMemoryError:
            raise
        except CheckpointError as error:
            vision = TextOnly.for_fault(str(error).replace(f"{checkpoint.tensors.folder}: ", ""))
        except Exception as error:  # transformers raises errors of every type
            cause = " ".join(str(error).split())
            vision = TextOnly.for_fault(f"transformers cannot run its vision tower: {type(error).__name__}: {cause}")
    is_on_every_rank = group.smallest(int(isinstance(vision, VisionSpec)))
    if isinstance(vision, VisionSpec):
        return Images(vision, encoder, group, dtype) if is_on_every_rank else TextOnly()
    return vision


def log_text_only(text_only: TextOnly, group: Group) -> None:
    if text_only.is_fault and group.rank == 0:
        log.warning("Images will be refused: %s. text_only silences this.", text_only.cause)


def _warm_up(encoder: ImageEncoder, vision: VisionSpec) -> None:
    """It also shows that the tower fits the decoder. On a CPU, Gemma 3's one size of image would take a minute."""
    images = vision.images
    on_gpu = encoder.device.type == "cuda"
    if images.family == "gemma3" and not on_gpu:
        return
    tokens = images.most_tokens if images.family == "gemma3" else min(images.most_tokens, _WARM_UP_TOKENS * on_gpu)
    across = max(math.isqrt(tokens), 1)
    features = encoder.encode(bytes(3 * (across * images.token_side) ** 2), across, across)
    if features.shape != (across**2, *vision.feature_shape):
        raise CheckpointError(f"its vision tower gives features of the shape {list(features.shape[1:])}")
