"""The kernel for few rows, which runs in place of a matmul's own. That one is tested first, and is the reference."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from smidgen.ops.linear import Matmul
from smidgen.ops.selection import Operation, Run, gluon_kernel, kernel_module
from smidgen.ops.selector import Selector
from smidgen.ops.target import Target
from smidgen_kernels.few_rows.layouts import Matrix, layout_of, most_rows


@dataclass(frozen=True)
class ByRows:
    """A matmul's kernel, with its bias."""

    many_rows: Run
    bias: torch.Tensor | None
    few_rows: Run | None = None
    most_rows: int = 0

    def __call__(self, x: torch.Tensor, matrix: Any) -> torch.Tensor:
        if self.few_rows and len(x) <= self.most_rows and not getattr(matrix, "before_lora", False):
            return self.few_rows(x, matrix, self.bias)
        if self.bias is None:
            return self.many_rows(x, matrix)
        if isinstance(matrix, torch.Tensor) and matrix.is_cuda:
            return F.linear(x, matrix, self.bias)
        return self.many_rows(x, matrix).add_(self.bias)


class FewRows(NamedTuple):
    matmul: Matmul
    inputs: int
    bias: torch.Tensor | None


def _reference(target: Target, problem: FewRows) -> Run:
    return lambda x, matrix, bias: ByRows(problem.matmul.kernel, bias)(x, matrix)


def _gluon(target: Target, problem: FewRows) -> Run:
    kernel: Run = kernel_module("few_rows.gluon_kernel").multiply
    return kernel


def _cases(target: Target, problem: FewRows) -> Iterator[tuple[Any, ...]]:
    most = most_rows(problem.matmul.matrix, problem.inputs)
    for rows in sorted({min(most, 1), most} - {0}):
        yield target.random(rows, problem.inputs), problem.matmul.matrix, problem.bias


FEW_ROWS_MATMUL = Operation("few_rows_matmul", _reference, (gluon_kernel(_gluon),), _cases)


def by_rows(selector: Selector, matmul: Matmul, inputs: int, bias: torch.Tensor | None, kind: str | None) -> Matmul:
    """With the bias, and with the kernel for few rows where that is faster. Without a `kind`, that is not tried."""
    few_rows = None
    if kind and isinstance(matmul.matrix, Matrix):
        kind = f"{kind}, as {layout_of(matmul.matrix)._replace(bias=bias)}"
        few_rows = selector.fast(FEW_ROWS_MATMUL, FewRows(matmul, inputs, bias), kind)
    most = most_rows(matmul.matrix, inputs) if few_rows else 0
    return replace(matmul, kernel=ByRows(matmul.kernel, bias, few_rows, most)) if most or bias is not None else matmul
