"""The tokens that half precision may send to other experts, where a router's scores are nearly tied."""

from unittest import mock

import torch

from smidgen_kernels.experts import reference
from support.core import Core

DRAWS = 16


def near_ties(folder, prompt, error):
    """For each token: whether that relative error in some layer's float32 router logits changes its experts."""
    core = Core(folder)
    with mock.patch.object(reference, "_choose", wraps=reference._choose) as choose:
        core.generate(prompt, max_tokens=1)
    generator = torch.Generator().manual_seed(0)
    is_tied = torch.zeros(len(prompt), dtype=torch.bool)
    for (logits, *rule), _ in choose.call_args_list:
        chosen = _experts(logits, rule)
        for _ in range(DRAWS):
            noise = error * logits.std() * torch.randn(logits.shape, generator=generator)
            is_tied |= (_experts(logits + noise, rule) != chosen).any(1)
    return is_tied


def _experts(logits, rule):
    experts, _ = reference._choose(logits, *rule)
    return experts.sort().values
