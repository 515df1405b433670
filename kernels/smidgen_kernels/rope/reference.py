import torch

from smidgen_kernels.paging import PagedBatch


def rope_and_store(qkv: torch.Tensor, rotation: torch.Tensor, cache: torch.Tensor, batch: PagedBatch) -> torch.Tensor:
    """The rotated queries, [tokens, heads, head size]. `rotation` is [positions, 2 (cos, sin), head size / 2]."""
    kv_heads, head_size = cache.shape[3:]
    heads = qkv.unflatten(1, (-1, head_size))
    cos, sin = rotation[batch.positions].split(1, 1)
    first, second = heads[:, :-kv_heads].chunk(2, -1)
    rotated = torch.cat((first * cos - second * sin, second * cos + first * sin), -1).to(qkv.dtype)
    cache.flatten(1, 2)[:, batch.slots] = torch.stack((rotated[:, -kv_heads:], heads[:, -kv_heads:]))
    return rotated[:, :-kv_heads].contiguous()
