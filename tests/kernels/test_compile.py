"""Every kernel variant compiles for every card that we support, and fits it. No GPU is needed."""

import re

import pytest

pytest.importorskip("triton")

from support.offline import compiling_for
from support.variants import CARDS, DTYPES, target_for, variants


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("card", "variant"), [(card, variant) for card in CARDS for variant in variants(card)], ids=str
)
def test_compiles_within_shared_memory(card, variant, dtype):
    with compiling_for(CARDS[card].capability) as compiled:
        variant.launch(target_for(card, dtype, "cpu"))
    assert compiled
    for kernel in compiled.values():
        assert kernel.metadata.shared <= CARDS[card].shared_bytes
        # A partial wait leaves a dot running while its operand's registers are overwritten. See docs/kernels.md.
        assert set(re.findall(r"wgmma\.wait_group\.sync\.aligned (\d+)", kernel.asm["ptx"])) <= {"0"}
