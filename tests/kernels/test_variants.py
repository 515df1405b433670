"""Every kernel variant against its reference: on a GPU, and without one in Triton's interpreter."""

import itertools
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from smidgen.ops.attention import ROPE_AND_ATTEND
from smidgen.ops.selection import compare
from smidgen_kernels.gpu import Gpu
from smidgen_kernels.packed_matmul.tiles import expert_tiles_for, tiles_for
from support import interpreter
from support.expert_variants import expert_variants
from support.layer_variants import SHAPE, interpretable_layer_variants
from support.mamba_variants import interpretable_mamba_variants
from support.matmul_variants import PACKINGS, ExpertVariant, PackedVariant, ThinVariant, lora_variants, routing_variants
from support.mla_variants import interpretable_mla_variants
from support.small_batch_variants import interpretable_small_batch_variants
from support.variants import CARDS, all_variants, target_for


@pytest.mark.gpu
@pytest.mark.parametrize(("card", "variant", "dtype"), all_variants(), ids=str)
def test_on_the_gpu(card, variant, dtype, monkeypatch):
    if CARDS[card].is_hopper and not Gpu.of(torch.device("cuda")).is_hopper:
        pytest.skip("needs a Hopper GPU")
    if not CARDS[card].is_hopper:
        monkeypatch.setenv("DISABLE_MMA_V3", "1")  # even on Hopper, Triton then uses that card's matrix instructions
    variant.check(target_for(card, dtype, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("fp8_cache", [False, True])
def test_attention_with_rope_reads_no_unwritten_slot(fp8_cache):
    """Its self-test cannot show this, since that compares the caches too."""
    if not Gpu.of(torch.device("cuda")).is_hopper:
        pytest.skip("needs a Hopper GPU")
    target = replace(target_for("h100", "float16", "cuda"), fp8_cache=fp8_cache)
    shape, operation = replace(SHAPE, heads=8, head_size=128), ROPE_AND_ATTEND
    for qkv, norm, cache, scales, batch, *rest in operation.cases(target, shape):
        expected = operation.reference(target, shape)(qkv, norm, cache.clone(), scales, batch, *rest)
        for slot in batch.slots.tolist():
            cache.view(torch.uint8)[:, slot // batch.page_size, slot % batch.page_size :] = 255  # NaNs
        compare(operation.kernels[0].prepare(target, shape)(qkv, norm, cache, scales, batch, *rest), expected)


def interpretable():
    """The interpreter has no Gluon and no bfloat16, and is slow: each tile and each packing comes once."""
    packings = itertools.cycle(PACKINGS)
    for card in ("h100", "a10g"):
        yield from ((card, PackedVariant(tile, next(packings))) for tile in tiles_for(CARDS[card]))
    yield "h100", ExpertVariant(expert_tiles_for(CARDS["h100"])[0], "nf4-g64")
    yield "h100", ExpertVariant(expert_tiles_for(CARDS["h100"])[3], "dense")
    yield from (("h100", variant) for variant in expert_variants())
    yield from (("h100", variant) for variant in interpretable_small_batch_variants())
    yield "h100", ThinVariant(21, 203)
    yield from (("h100", variant) for variant in interpretable_mamba_variants())
    yield from (("h100", variant) for variant in interpretable_mla_variants())
    yield from (
        ("h100", variant) for variant in (*routing_variants(), *lora_variants(), *interpretable_layer_variants())
    )


@pytest.mark.slow
def test_in_the_interpreter():
    """In a process of its own, because the interpreter must be chosen before Triton is imported."""
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.split() == [str(variant) for _, variant in interpretable()]


if __name__ == "__main__":
    interpreter.speed_up()
    for name, each in interpretable():
        each.check(target_for(name, "float16", "cpu"))
        print(each, flush=True)
