"""Compile Triton kernels for a card that is not here: launches become compilations."""

import contextlib
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


class AbsentDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return f"sm_{self.capability}"  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device):
        return 0


@contextlib.contextmanager
def compiling_for(capability):
    """Yields a dict that collects each variant launched inside, by its hash."""
    compiled, run = {}, JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    with (
        mock.patch.object(triton.runtime.driver, "_active", AbsentDriver(capability)),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield compiled
