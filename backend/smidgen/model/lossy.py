"""What the loader does for the lossy options, and what it says of them."""

import logging
from collections.abc import Mapping, Sequence

import torch

from smidgen.checkpoint import Checkpoint
from smidgen.checkpoint.cache_scales import cache_scale_names, read_cache_scales
from smidgen.checkpoint.reader import LOAD_TIME_SCHEMES
from smidgen.ops import Ops, Target
from smidgen.ops.experts import ROUTE
from smidgen.ops.fp8_over_4_bits import FEWEST_FP8_ROWS, FP8_OVER_4_BITS
from smidgen.weights import DenseWeight, Weight, concat

log = logging.getLogger(__name__)

NO_CACHE_SCALES = "the checkpoint has no scales for it, so they are 1.0, and keys and values beyond 448 are clipped"
HEAD_IS_QUANTIZED = "the checkpoint's head is quantized already, and stays as it is"
NO_FP8_KERNEL = "fp8_activations has no effect: no 4-bit layer has a kernel for it"
FP8_ACTIVATIONS_ON_A_CPU = "on a CPU that is slower, and only shows how the output would change"
_HEAD_ROWS_AT_ONCE = 8192  # rounding takes float32 copies, which for a whole head are gigabytes


def cache_scales_of(checkpoint: Checkpoint, kv_heads: Mapping[str, int], target: Target) -> dict[str, torch.Tensor]:
    """For an FP8 cache, by each layer's prefix: [2, KV heads]."""
    if not target.fp8_cache:
        return {}
    stored = read_cache_scales(checkpoint.tensors, kv_heads)
    return stored or {layer: torch.ones(2, heads) for layer, heads in kv_heads.items()}


def round_rows(values: torch.Tensor, scheme: str) -> Weight:
    """Each row is rounded alone, so the result does not depend on which rank has it."""
    whole = concat([LOAD_TIME_SCHEMES[scheme](rows) for rows in values.split(_HEAD_ROWS_AT_ONCE)])
    assert whole
    return whole


def round_to_int8(values: torch.Tensor) -> Weight:
    return round_rows(values, "int8")


def rounded_head(head: Weight) -> Weight:
    if isinstance(head, DenseWeight):
        return round_to_int8(head.values)
    log.warning("head_quantization is int8, but %s.", HEAD_IS_QUANTIZED)
    return head


def log_cache_scales(checkpoint: Checkpoint, layers: Sequence[str], target: Target) -> None:
    if not (names := cache_scale_names(checkpoint.tensors, layers)):
        if target.fp8_cache:
            log.warning("The KV cache is FP8, but %s.", NO_CACHE_SCALES)
    elif target.fp8_cache:
        log.info("The KV cache is FP8, with the scales %s and the like.", names[0])
    else:
        log.info("The KV cache is exact. kv_cache_dtype: fp8 would use the scales %s and the like.", names[0])


def log_fp8_activations(ops: Ops) -> None:
    if FP8_OVER_4_BITS.name not in ops.kernels:
        log.warning("%s.", NO_FP8_KERNEL)
    elif ops.target.device.type == "cpu":
        log.warning("4-bit layers multiply in FP8 in large steps; %s.", FP8_ACTIVATIONS_ON_A_CPU)
    else:
        but = ", but for the experts" * (ROUTE.name in ops.kernels)
        log.info("4-bit layers multiply in FP8 in steps of %d tokens or more%s.", FEWEST_FP8_ROWS, but)
