"""The residual stream, from the embedding to the last norm."""

from collections.abc import Callable

import torch

from smidgen.ops import Norm, Ops
from smidgen.ranks.group import Group


class Residual:
    """A branch's result is added by the norm that reads the stream next, in the same kernel."""

    def __init__(self, embeddings: torch.Tensor, ops: Ops, group: Group) -> None:
        self._add_norm = ops.add_norm
        self._group = group
        self._branch = embeddings
        self._branch_weight: torch.Tensor | None = None
        self._scale: torch.Tensor | None = None
        self._before_branch = torch.zeros_like(embeddings)
        self._total = self._before_branch

    def normed(self, norm: Norm, order: torch.Tensor | None) -> torch.Tensor:
        normed, self._total = self._add_norm(
            self._branch, self._before_branch, self._branch_weight, norm, order, self._scale
        )
        return normed

    @property
    def tokens(self) -> int:
        return len(self._branch)

    @property
    def is_scaled(self) -> bool:
        return self._scale is not None

    def read_by(self, kernel: Callable[..., tuple[torch.Tensor, ...]], *arguments: object) -> list[torch.Tensor]:
        """In place of `normed`, unless it `is_scaled`, for a kernel that makes the sum itself and gives it first."""
        self._total, *results = kernel(self._branch, self._before_branch, self._branch_weight, *arguments)
        return results

    def value(self, norm: Norm) -> torch.Tensor:
        """The stream itself. The kernel needs a `norm`, whose result is dropped."""
        self.normed(norm, None)
        return self._total

    def add(self, branch: torch.Tensor, norm: Norm | None) -> None:
        """Adds up the ranks' shares of a branch that has read the stream. With `norm`, the sum passes through that."""
        self.add_whole(self._group.all_reduce(branch), norm)

    def add_whole(self, branch: torch.Tensor, norm: Norm | None) -> None:
        """The same, for a branch that every rank has whole."""
        self._branch = branch
        self._branch_weight = norm.weight if norm else None
        self._before_branch = self._total
        self._scale = None

    def scale(self, factor: torch.Tensor) -> None:
        """Multiplies the stream, once a branch has been added to it."""
        self._scale = factor
