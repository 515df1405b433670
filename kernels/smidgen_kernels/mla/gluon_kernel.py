"""The absorbed form on Hopper. Steps with prefills, and unusual shapes, go to the Triton kernel."""

from functools import partial

import torch

from smidgen_kernels.attention.softmax import LOG2_E
from smidgen_kernels.carveout import use_common_carveout
from smidgen_kernels.gpu import Gpu, ceil_div
from smidgen_kernels.mla import absorbed, tiles, triton_kernel
from smidgen_kernels.mla.gluon_decode import ENTRY, LATENT, attend_decoded_entries
from smidgen_kernels.paging import PagedBatch


def attend_entries(
    queries: torch.Tensor, cache: torch.Tensor, batch: PagedBatch, scale: float, out: torch.Tensor, gpu: Gpu
) -> None:
    tokens, heads, latent = out.shape
    if batch.decode_tokens < tokens or (latent, cache.shape[-1]) != (LATENT.value, ENTRY.value):
        absorbed.attend_entries(queries, cache, batch, scale, out, gpu)
        return
    tile = tiles.decode_tile(gpu, tokens, heads)
    all_tiles = tokens * ceil_div(heads, tile.queries)
    split = tiles.split_for(gpu, all_tiles, tile)
    parts, part_weights = absorbed.room_for_parts(out, split)
    kernel = attend_decoded_entries[all_tiles, split.parts](
        queries, cache, parts, part_weights, batch.positions, batch.rows, batch.page_table, batch.page_table.shape[1],
        split.turn, int(batch.distinct_rows), scale * LOG2_E, heads, batch.page_size, tile.queries, launch_pdl=True,
    )  # fmt: skip
    use_common_carveout(kernel)
    absorbed.join_parts(parts, part_weights, out, batch, split, gpu)


attend_absorbed = partial(triton_kernel.attend_absorbed, attend_entries=attend_entries)
