import torch


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float, order: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The normalized sum, with its columns permuted by `order`, and the sum."""
    total = x + residual
    wide = total.float()
    normed = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight
    return normed if order is None else normed[:, order], total
