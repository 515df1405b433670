import subprocess
import sys

import pytest

pytest.importorskip("triton")

from smidgen_kernels.packed_matmul.tiles import choose, rows_covering_choices
from support.variants import CARDS


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
@pytest.mark.parametrize(("outputs", "padded"), [(576, 640), (960, 1024), (6144, 6144), (128256, 128256)])
def test_the_self_test_reaches_every_choice_within_bounded_memory(card, outputs, padded):
    tested = rows_covering_choices(card, 8192, outputs, 4096)
    assert {choose(card, rows, padded, 4096) for rows in tested} >= {
        choose(card, rows, padded, 4096) for rows in range(1, 8193)
    }
    assert max(tested) * outputs <= 1 << 27


def test_cpu_kernels_compile_where_nothing_can_be_cached():
    """numba has no cache for a function without a source file, just as for one without a writable folder."""
    program = "from smidgen_kernels.cpu import serial; print(serial(lambda x: x + 1)(1))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "2\n"
