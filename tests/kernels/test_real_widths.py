"""The packed matmul at real models' widths, few of which are multiples of 128, and with the experts' activations."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

from smidgen.model.sharding import Shard
from smidgen_kernels.fp8_experts.tiles import TILES as FP8_TILES
from smidgen_kernels.packed_matmul.packing import pack
from smidgen_kernels.packed_matmul.tiles import expert_tiles_for
from support import interpreter
from support.grouped_variants import Fp8ExpertVariant
from support.matmul_variants import (
    CLAMPED,
    MXFP4,
    RELU2,
    FusedExpertVariant,
    PackedVariant,
    activation_variants,
    random_matrix,
)
from support.models import EXHAUSTIVE
from support.variants import CARDS, target_for

TILES = expert_tiles_for(CARDS["h100"])
WIDTHS = (704, 1856, 2112, 2688, 2880)
REAL_PACKINGS = ("fp4-g16", MXFP4, "int4-g32", "int4-g64", "int4-g128", "fp8-g128")


def checks():
    """Variants, each with its cases: the arguments of its `launch`."""
    yield FusedExpertVariant(TILES[0], MXFP4, CLAMPED, True), [(2, 64, 704, 2)]
    yield FusedExpertVariant(TILES[3], "int4-g32", None, True), [(33, 64, 704, 1)]
    yield FusedExpertVariant(TILES[2], "int4-g64", RELU2, False), [(2, 64, 1856, 1)]
    yield Fp8ExpertVariant(FP8_TILES[0]), [(144, 300, "silu", True, (0, 1, 9), 2), (144, 192, None, False, (2, 0), 1)]
    if EXHAUSTIVE:  # FP8 blocks that end short
        yield FusedExpertVariant(TILES[0], "fp8-g128", RELU2, True), [(2, 576, 192, 2)]
    for index, packing in enumerate(REAL_PACKINGS if EXHAUSTIVE else ()):
        for width in WIDTHS:
            tile = TILES[(index + width // 64) % len(TILES)]
            yield FusedExpertVariant(tile, packing, CLAMPED, True), [(2, 2 * width, 64, 1)]
            yield FusedExpertVariant(tile, packing, None, True), [(2, 64, width, tile.max_split)]
            yield PackedVariant(tile, packing), [(2, 64, width, tile.max_split, "gelu_tanh")]


@pytest.mark.slow
def test_in_the_interpreter():
    """In a process of its own, because the interpreter must be chosen before Triton is imported."""
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.split() == [str(variant) for variant, _ in checks()]


@pytest.mark.gpu
@pytest.mark.parametrize("packing", REAL_PACKINGS)
@pytest.mark.parametrize("width", WIDTHS)
def test_on_the_gpu(width, packing):
    target = target_for("h100", "bfloat16", "cuda")
    for tile in TILES:
        FusedExpertVariant(tile, packing, CLAMPED, True).check(target, [(tile.rows, 2 * width, 2880, tile.max_split)])
        FusedExpertVariant(tile, packing, None, True).check(target, [(tile.rows, 2880, width, tile.max_split)])


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("width", WIDTHS)
def test_only_the_last_rank_is_padded(width, ranks):
    target = target_for("h100", "bfloat16", "cpu")
    parts = [len(Shard(rank, ranks).part_of(width)) for rank in range(ranks)]
    downs = [pack(random_matrix(target, 128, part, "int4-g32"), target.dtype, None) for part in parts]
    padding = [2 * down.codes.nbytes // 128 - part for down, part in zip(downs, parts, strict=True)]
    assert padding == [0] * (ranks - 1) + [width % 128]


if __name__ == "__main__":
    interpreter.speed_up()
    interpreter.convert_fp8_exactly()
    cpu = target_for("h100", "float16", "cpu")
    for activation in activation_variants():
        activation.check(cpu)
    for each, cases in checks():
        each.check(cpu, cases)
        print(each, flush=True)
