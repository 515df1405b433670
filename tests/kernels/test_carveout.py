from types import SimpleNamespace
from unittest import mock

from smidgen_kernels import carveout


def test_every_kernel_that_asks_gets_the_division_that_the_largest_needs(monkeypatch):
    percents = {}
    driver = mock.Mock(cuFuncSetAttribute=lambda function, _, percent: percents.update({function.value: percent}))
    monkeypatch.setattr(carveout.ctypes, "CDLL", lambda name: driver)
    monkeypatch.setattr(carveout, "_shared_bytes", {})

    def ask(function, shared):
        carveout.use_common_carveout(SimpleNamespace(function=function, metadata=SimpleNamespace(shared=shared)))

    ask(1, 4096)
    ask(None, 200_000)  # compiled, and never launched
    assert percents == {1: 43}
    ask(2, 167_936)
    ask(3, 0)
    assert percents == {1: 100, 2: 100, 3: 100}
