"""Compiling ahead: it fills Triton's cache on every core, or the self-tests would compile one variant at a time.

Loading is rehearsed for one layer of each kind and the head, with each launch only noted. Nothing here decides
anything: a variant that is missed, or whose compiler fails, crashes or hangs, is compiled again in its self-test, which
takes the blame.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from smidgen.contracts.messages import Crash, Load, Progress
from smidgen.ops.selector import Rules
from smidgen.ops.target import Target
from smidgen.system import host
from smidgen.system.forks import ForkJob, try_in_forks

log = logging.getLogger(__name__)

LoadParts = Callable[[Rules], None]

_COMPILER_BYTES = 2**30


def compile_ahead(
    load: Load, target: Target, rules: Rules, report: Callable[[Progress], None], load_parts: LoadParts
) -> float:
    """Returns the seconds that it took."""
    was_compiled_before = rules.self_test_cache.passed or load.trust == "faults"
    if target.device.type != "cuda" or was_compiled_before:
        return 0
    compilers = _compilers(load)
    if compilers < 2:
        return 0
    began = time.monotonic()
    try:
        jobs = rehearse(rules, load_parts)
        # It gives up in time for the watchdog, which could name no kernel.
        for done, _ in enumerate(try_in_forks(jobs, at_once=compilers, timeout=load.config.stall_timeout / 2), 1):
            report(Progress("compiling kernels", done, len(jobs)))
    except Crash:
        raise
    except Exception as error:  # if the fault is the checkpoint's, loading it will say so
        log.info("The kernels cannot be compiled together, so each is compiled in its self-test: %s", error)
    torch.cuda.empty_cache()
    return time.monotonic() - began


def rehearse(rules: Rules, load_parts: LoadParts) -> list[ForkJob]:
    """A job for each variant that the layers' self-tests would have to compile or load."""
    with _launches_noted() as jobs:
        load_parts(rules.for_rehearsal())
    return list(jobs.values())


def _compilers(load: Load) -> int:
    cores = min(torch.get_num_threads(), host.core_limit() or torch.get_num_threads())
    workers = (load.place.local_size if load.place else 1) * load.config.data_parallel  # they all start at once
    return min(cores, host.spare_bytes() // _COMPILER_BYTES) // workers


@contextlib.contextmanager
def _launches_noted() -> Iterator[dict[object, ForkJob]]:
    """No kernel runs, not even one that is compiled: its inputs may be those that another has not written."""
    from triton.runtime import JITFunction, cache, driver

    cache.triton_key()  # it hashes the whole compiler, which each fork would do again
    jobs: dict[object, ForkJob] = {}
    run = JITFunction.run
    compile_variant = JITFunction._do_compile

    def build(*variant: Any) -> None:
        kernel = compile_variant(*variant)
        driver.active.launcher_cls(kernel.src, kernel.metadata)  # Triton 3.6 runs a C compiler for each signature

    def note(function: Any, key: str, *details: Any) -> None:
        # Triton's hash of a source depends on which others it has hashed before, so keep the self-tests' order here.
        jobs[function.cache_key, key] = partial(build, function, key, *details)

    JITFunction.run = lambda *arguments, **options: run(*arguments, **options | {"warmup": True})
    JITFunction._do_compile = note
    try:
        yield jobs
    finally:
        JITFunction.run = run
        JITFunction._do_compile = compile_variant
