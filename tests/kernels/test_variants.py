"""Every kernel variant against its reference: on a GPU, and without one in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

from smidgen_kernels.gpu import Gpu
from support.variants import CARDS, DTYPES, target_for, variants


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("card", "variant"), [(card, variant) for card in CARDS for variant in variants(card)], ids=str
)
def test_on_the_gpu(card, variant, dtype):
    if CARDS[card].is_hopper and not Gpu.of(torch.device("cuda")).is_hopper:
        pytest.skip("needs a Hopper GPU")
    variant.check(target_for(card, dtype, "cuda"))


@pytest.mark.slow
@pytest.mark.parametrize("card", ["h100", "a10g"])
def test_in_the_interpreter(card):
    """The interpreter must be chosen before Triton is imported, and has no bfloat16 arithmetic."""
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, __file__, card], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert len(run.stdout.splitlines()) == len(variants(card))


if __name__ == "__main__":
    for each in variants(sys.argv[1]):
        if sys.argv[1] == "h100" or str(each).startswith(("matmul", "attention")):  # the others do not vary by card
            each.check(target_for(sys.argv[1], "float16", "cpu"))
        print(each, flush=True)
