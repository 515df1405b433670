"""Every variant of every GPU kernel, each with the inputs that launch it and a check of what it gives."""

import torch

from smidgen.ops import Target
from smidgen_kernels.gpu import Gpu
from support.expert_variants import expert_variants
from support.grouped_variants import grouped_variants
from support.layer_variants import layer_variants
from support.mamba_variants import mamba_variants
from support.matmul_variants import matmul_variants
from support.mla_variants import mla_variants
from support.small_batch_variants import small_batch_variants
from support.trade_variants import trade_variants

CARDS = {
    "a100": Gpu(80, 108, 163 * 1024),
    "a10g": Gpu(86, 80, 99 * 1024),
    "l4": Gpu(89, 58, 99 * 1024),
    "h100": Gpu(90, 132, 227 * 1024),
}
DTYPES = ("float16", "bfloat16")


def variants(card, dtype):
    gpu = CARDS[card]
    return [
        *matmul_variants(gpu, dtype),
        *expert_variants(),
        *grouped_variants(gpu),
        *trade_variants(gpu),
        *layer_variants(gpu),
        *mamba_variants(),
        *mla_variants(),
        *small_batch_variants(gpu),
    ]


def all_variants():
    return [(card, variant, dtype) for card in CARDS for dtype in DTYPES for variant in variants(card, dtype)]


def target_for(card, dtype, device):
    return Target(torch.device(device), getattr(torch, dtype), max_tokens=256, posing_as=CARDS[card])
