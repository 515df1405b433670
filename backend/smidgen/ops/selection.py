"""Kernels, operations, and the self-test that decides between a kernel and its reference."""

import logging
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any, Generic, TypeVar

import torch

from smidgen.ops.target import Target

log = logging.getLogger(__name__)

Problem = TypeVar("Problem")
Run = Callable[..., Any]

REFERENCE = "torch"
# Relative error of each row. Rounding alone gives about a fifth of this.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Kernel(Generic[Problem]):
    name: str
    is_for: Callable[[Target], bool]  # this kind of device
    why_not: Callable[[Target], str | None]  # on such a device; users are told
    prepare: Callable[[Target, Problem], Run]


@dataclass(frozen=True)
class Operation(Generic[Problem]):
    name: str
    reference: Callable[[Target, Problem], Run]
    kernels: tuple[Kernel[Problem], ...]
    cases: Callable[[Target, Problem], Iterable[tuple[Any, ...]]]  # arguments that reach every variant
    writes_argument: int | None = None


def kernel_module(name: str) -> Any:
    """Kernels are imported when they are tried, so a broken compiler is one more failed self-test."""
    return import_module(f"smidgen_kernels.{name}")


def triton_kernel(prepare: Callable[[Target, Problem], Run], any_dtype: bool = False) -> Kernel[Problem]:
    def why_not(target: Target) -> str | None:
        if target.dtype == torch.float32 and not any_dtype:
            return "they compute in float16 and bfloat16 only"
        return "they need compute capability 8.0 or later" if target.gpu.capability < 80 else None

    return Kernel("triton", lambda target: target.device.type == "cuda", why_not, prepare)


def gluon_kernel(prepare: Callable[[Target, Problem], Run]) -> Kernel[Problem]:
    """For Hopper only. A Triton kernel stands behind it."""
    triton = triton_kernel(prepare)
    return replace(triton, name="gluon", is_for=lambda target: triton.is_for(target) and target.gpu.is_hopper)


def triton_function(package: str, function: str, any_dtype: bool = False) -> Kernel[Any]:
    """A Triton kernel that takes its reference's arguments and the card."""
    return triton_kernel(
        lambda target, _: partial(getattr(kernel_module(f"{package}.triton_kernel"), function), gpu=target.gpu),
        any_dtype,
    )


def numba_kernel(prepare: Callable[[Target, Problem], Run]) -> Kernel[Problem]:
    def why_not(target: Target) -> str | None:
        return None if target.dtype == torch.float32 else "they compute in float32 only"

    def prepare_threads_too(target: Target, problem: Problem) -> Run:
        kernel_module("cpu").share_threads_with_torch()
        return prepare(target, problem)

    return Kernel("numba", lambda target: target.device.type == "cpu", why_not, prepare_threads_too)


def numba_function(package: str, function: str) -> Kernel[Any]:
    """A CPU kernel that takes its reference's arguments."""
    return numba_kernel(lambda *_: getattr(kernel_module(f"{package}.cpu_kernel"), function))


class Mismatch(Exception):
    pass


def compare(result: torch.Tensor, expected: torch.Tensor) -> None:
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        raise Mismatch(f"it gave {result.dtype} {list(result.shape)} for {expected.dtype} {list(expected.shape)}")
    if not expected.is_floating_point():
        if not torch.equal(result, expected):
            raise Mismatch(f"it gave {result.tolist()} for {expected.tolist()}")
        return
    error = ((result.float() - expected).norm(dim=-1) / (expected.float().norm(dim=-1) + 1e-6)).max().item()
    if not error <= TOLERANCE[expected.dtype]:
        raise Mismatch(f"relative error {error:.3g} in a result of shape {list(expected.shape)}")


def self_test(operation: Operation[Problem], run: Run, target: Target, problem: Problem) -> None:
    """Raises if `run` does, or if it differs from the reference."""

    def results(function: Run, case: tuple[Any, ...]) -> list[torch.Tensor]:
        arguments = [value.clone() if index == operation.writes_argument else value for index, value in enumerate(case)]
        result = function(*arguments)
        written = [] if operation.writes_argument is None else [arguments[operation.writes_argument]]
        return [*(result if isinstance(result, tuple) else [result]), *written]

    reference = operation.reference(target, problem)
    for case in operation.cases(target, problem):
        for expected, result in zip(results(reference, case), results(run, case), strict=True):
            compare(result, expected)


class Selector:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.chosen: dict[str, set[str]] = {}  # operation: the kernels that run it
        self.fallbacks: list[str] = []
        self._passed: dict[Hashable, bool] = {}
        self._declined: set[str] = set()

    def choose(self, operation: Operation[Problem], problem: Problem, kind: Hashable = None) -> Run:
        if run := self.fast(operation, problem, kind):
            return run
        self.chosen.setdefault(operation.name, set()).add(REFERENCE)
        return operation.reference(self.target, problem)

    def fast(self, operation: Operation[Problem], problem: Problem, kind: Hashable = None) -> Run | None:
        """The first kernel that passes. Problems of one `kind` launch the same variants, so one is tested."""
        for kernel in operation.kernels:
            key = (operation.name, kernel.name, kind)
            if not self._applies(kernel) or self._passed.get(key) is False:
                continue
            try:
                run = kernel.prepare(self.target, problem)
                if key not in self._passed:
                    self_test(operation, run, self.target, problem)
            except (torch.OutOfMemoryError, MemoryError):
                raise  # no fault of the kernel, and the reference needs more
            except Exception as error:
                self._passed[key] = False
                self._report(f"{kernel.name} {operation.name}{f' {kind}' if kind else ''}", error)
            else:
                self._passed[key] = True
                self.chosen.setdefault(operation.name, set()).add(kernel.name)
                return run
        return None

    def _applies(self, kernel: Kernel[Any]) -> bool:
        if not kernel.is_for(self.target):
            return False
        if (reason := kernel.why_not(self.target)) and reason not in self._declined:
            self._declined.add(reason)
            log.warning("The %s kernels are not used, because %s. Their slower references run.", kernel.name, reason)
        return reason is None

    def _report(self, kernel: str, error: BaseException) -> None:
        while error.__cause__:  # Triton wraps the cause once for each enclosing function
            error = error.__cause__
        self.fell_back("A kernel failed its self-test", f"{kernel}: {type(error).__name__}: {error}")

    def fell_back(self, event: str, cause: str) -> None:
        if cause not in self.fallbacks:
            self.fallbacks.append(cause)
            log.warning("%s, so a slower one runs in its place. %s", event, cause)
