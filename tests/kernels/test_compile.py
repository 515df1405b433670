"""Kernel variants compile for the cards that we support, and fit them. No GPU is needed.

All of them take over half an hour of one core, so `make test-compile` runs that. Otherwise each variant comes once for
Hopper and once for the other cards, which share their tiles, and the cards and dtypes take turns.
"""

import re
from collections import defaultdict

import pytest

pytest.importorskip("triton")

from support.models import EXHAUSTIVE
from support.offline import compiling_for
from support.variants import CARDS, all_variants, target_for

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_line_numbers(monkeypatch):
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")  # they take a tenth of the time


def cases(for_hopper):
    by_variant = defaultdict(list)
    for card, variant, dtype in all_variants():
        if CARDS[card].is_hopper == for_hopper:
            by_variant[str(variant)].append((card, variant, dtype))
    if EXHAUSTIVE:
        return [case for each in by_variant.values() for case in each]
    # The second term keeps a packing from meeting the same dtype with every tile.
    return [each[(index + index // 10) % len(each)] for index, each in enumerate(by_variant.values())]


def check(card, variant, dtype):
    gpu = CARDS[card]
    with compiling_for(gpu.capability) as compiled:
        variant.launch(target_for(card, dtype, "cpu"))
    assert compiled
    for kernel in compiled.values():
        assert kernel.metadata.shared <= min(
            each.shared_bytes for each in CARDS.values() if each.is_hopper == gpu.is_hopper
        )
        # A partial wait leaves a dot running while its operand's registers are overwritten.
        # See docs/internals/kernels.md. Gluon's prefill attention holds its operand until the full wait.
        if kernel.name != "_attend_prefills_by_pages" and re.search(r"wgmma\.mma_async[^;]*\}, *\{", kernel.asm["ptx"]):
            assert set(re.findall(r"wgmma\.wait_group\.sync\.aligned (\d+)", kernel.asm["ptx"])) == {"0"}


# Classes, so that two test processes can share the work.
class TestHopper:
    @pytest.mark.parametrize(("card", "variant", "dtype"), cases(for_hopper=True), ids=str)
    def test_compiles_within_shared_memory(self, card, variant, dtype):
        check(card, variant, dtype)


class TestOtherCards:
    @pytest.mark.parametrize(("card", "variant", "dtype"), cases(for_hopper=False), ids=str)
    def test_compiles_within_shared_memory(self, card, variant, dtype):
        check(card, variant, dtype)
