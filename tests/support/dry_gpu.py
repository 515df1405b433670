"""A whole model on an H100 that is not here. The host does all that it would, but kernels are only noted."""

import contextlib
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

from smidgen.model import lora
from smidgen.model.decoder import Decoder
from smidgen.ops import selector
from smidgen.runner import loading, startup
from smidgen.worker import loop
from smidgen_kernels import gpu as gpu_kernels
from smidgen_kernels.experts import router
from smidgen_kernels.lora import triton_kernel as lora_kernel
from smidgen_kernels.packed_matmul import output
from support.offline import AbsentDriver
from support.posing import PosingAsGpu
from support.variants import CARDS

_MEMORY = 80 << 30
_aten = torch.ops.aten
# Each reads the device's memory on the host, or copies from the host's.
_NOT_IN_A_GRAPH = {_aten._local_scalar_dense, _aten.nonzero, _aten.masked_select, _aten.equal, _aten.lift_fresh}
# Made on first use. A graph's memory is other kernels' too, and only that graph's replays would fill it.
_MADE_ONCE = (gpu_kernels.arrival_counters, router._mailboxes, output._mailboxes, lora_kernel._own_room)


def _made():
    return [memory.cache_info().misses for memory in _MADE_ONCE]


class DryGraph(TorchDispatchMode):
    """It refuses what a CUDA graph cannot record, and replays nothing."""

    recording = contextlib.ExitStack()

    def capture_begin(self, *pool, **options):
        refuse = mock.Mock(side_effect=AssertionError("a graph reads a tensor on the host"))
        self.recording.enter_context(mock.patch.multiple(torch.Tensor, tolist=refuse, numpy=refuse))
        self.recording.enter_context(self)
        self._made = _made()

    def capture_end(self):
        self.recording.close()
        assert _made() == self._made, "a graph sets up what all of them share"

    def replay(self):
        pass

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        assert function.overloadpacket not in _NOT_IN_A_GRAPH, f"a graph cannot record {function}"
        return function(*arguments, **options or {})


@contextlib.contextmanager
def posing_as_a_gpu(card, graph_type):
    """Each self-test launches its cases, and compares nothing."""
    gpu = CARDS[card]
    mm, pack = torch.mm, lora.pack

    def launch_cases(operation, run, target, problem):
        for case in operation.cases(target, problem):
            run(*case)

    def mm_to_any_dtype(left, right, out_dtype=None, **options):
        return mm(left.to(out_dtype), right.to(out_dtype)) if out_dtype else mm(left, right, **options)

    properties = mock.Mock(total_memory=_MEMORY, multi_processor_count=gpu.processors)
    without_effect = ("synchronize", "empty_cache", "graph_pool_handle", "Stream")
    with (
        mock.patch.multiple(
            torch.cuda,
            CUDAGraph=graph_type,
            stream=contextlib.nullcontext,
            get_device_properties=lambda device: properties,
            get_device_capability=lambda device: divmod(gpu.capability, 10),
            get_device_name=lambda device: card,
            mem_get_info=lambda: (_MEMORY, _MEMORY),
            memory_reserved=lambda: 0,
            **dict.fromkeys(without_effect, lambda *device: None),
        ),
        mock.patch.object(torch, "mm", mm_to_any_dtype),
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
        mock.patch.object(torch._C, "_host_emptyCache", create=True),
        mock.patch.object(lora, "pack", lambda layers, dtype, pinned: pack(layers, dtype, pinned=False)),
        mock.patch("smidgen_kernels.gpu.Gpu.of", lambda device: gpu),
        mock.patch.object(startup, "choose_device", lambda config: PosingAsGpu("cpu")),
        mock.patch.object(loading, "compile_ahead", return_value=0),
        mock.patch.object(loop, "check_plan"),
        mock.patch.object(selector, "self_test", launch_cases),
    ):
        yield


@contextlib.contextmanager
def dry_h100():
    """Yields a set that collects each variant launched inside. Every logit is 0."""
    variants, logits = set(), Decoder.logits
    for memory in _MADE_ONCE:
        memory.cache_clear()
    driver = AbsentDriver(90)
    driver.get_current_device = lambda: "dry"  # or a variant that another test has compiled would be launched

    def note(function, key, *details):
        variants.add((function.__module__, function.__name__, key))

    with (
        posing_as_a_gpu("h100", DryGraph),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "_do_compile", note),
        mock.patch.object(Decoder, "logits", lambda *arguments: logits(*arguments).zero_()),
        DryGraph.recording,  # one that fails must not outlast its test
    ):
        yield variants


@contextlib.contextmanager
def self_tested(variants):
    """Yields a set that gets those of `dry_h100`'s variants which were launched before a runner was made."""
    tested, runner_for = set(), startup._runner_for

    def after_the_self_tests(*arguments):
        runner = runner_for(*arguments)
        tested.update(variants)
        return runner

    with mock.patch.object(startup, "_runner_for", after_the_self_tests):
        yield tested
