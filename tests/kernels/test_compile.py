"""Every kernel variant compiles for every card that we support, and fits it. No GPU is needed."""

import re

import pytest

pytest.importorskip("triton")

from support.offline import compiling_for
from support.variants import CARDS, all_variants, target_for


@pytest.mark.slow
@pytest.mark.parametrize(("card", "variant", "dtype"), all_variants(), ids=str)
def test_compiles_within_shared_memory(card, variant, dtype):
    with compiling_for(CARDS[card].capability) as compiled:
        variant.launch(target_for(card, dtype, "cpu"))
    assert compiled
    for kernel in compiled.values():
        assert kernel.metadata.shared <= CARDS[card].shared_bytes
        # A partial wait leaves a dot running while its operand's registers are overwritten. See docs/kernels.md.
        waits = set(re.findall(r"wgmma\.wait_group\.sync\.aligned (\d+)", kernel.asm["ptx"]))
        assert waits <= {"0"} or not re.search(r"wgmma\.mma_async[^;]*\}, *\{", kernel.asm["ptx"])
