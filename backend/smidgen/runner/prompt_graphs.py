"""CUDA graphs for short steps with runs of any length, which launches alone would make several times as long.

Only attention depends on how a step's tokens fall into runs. So all else is recorded, in pieces from one layer's
attention to the next one's, and attention is launched between them.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch

from smidgen.model.adapter_slots import AdapterSlots, Adapting
from smidgen.model.decoder import Attend, Decoder
from smidgen.model.spec import ModelSpec
from smidgen.ops import PagedBatch
from smidgen.runner.recording import AdapterTiles, Recorder

# tokens, positions and rows to hidden states, with something in place of attention
Forward = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Adapting | None, Attend], torch.Tensor]

_PIECE_BYTES = 2**17  # of GPU memory, outside torch's allocator; measured on an H100


def prompt_graph_sizes(most: int) -> list[int]:
    """A step is padded to the next of these, which mostly completes the matmuls' last tile."""
    return sorted({min(size, most) for size in (16, 32, *range(64, 512, 64), *range(512, most, 128), most)} - {0})


def driver_bytes(sizes: list[int], served: ModelSpec, has_adapters: bool, draft: ModelSpec | None) -> int:
    """What the driver keeps for all of a rank's pieces."""
    pieces = (len(served.layers) + 1) * (1 + has_adapters) + (len(draft.layers) + 1 if draft else 0)
    return len(sizes) * pieces * _PIECE_BYTES


class PromptGraphs:
    def __init__(
        self,
        forward: Forward,
        decoder: Decoder,
        caches: list[torch.Tensor],
        sizes: list[int],
        padding_row: int,
        recorder: Recorder,
        slots: AdapterSlots | None,
    ) -> None:
        self._decoder, self._caches, self._sizes = decoder, caches, sizes
        spec, target, longest = decoder.spec, decoder.ops.target, sizes[-1]
        self._padding = torch.zeros(3, -(-longest // 4) * 4, dtype=torch.int32, device=target.device)
        self._padding[2] = padding_row
        self._inputs = self._padding.clone()  # tokens, positions and rows, each starting on 16 bytes
        self._tiles = AdapterTiles(slots, longest, target.device)
        self._hidden = torch.zeros(longest, spec.hidden_size, dtype=target.dtype, device=target.device)
        # A piece leaves its queries here, and the next one finds attention's results.
        self._heads = self._hidden.new_zeros(longest, len(decoder.shard.heads), spec.head_size)

        def hand_over(queries: torch.Tensor, *_: object) -> torch.Tensor:
            heads = self._heads[: len(queries)].copy_(queries)
            recorder.cut()
            return heads

        def run(size: int, adapting: Adapting | None) -> torch.Tensor:
            tokens, positions, rows = self._inputs[:, :size]
            return self._hidden[:size].copy_(forward(tokens, positions, rows, adapting, hand_over))

        self._pieces = {
            (size, bool(adapting)): recorder.record(partial(run, size, adapting))[0]
            for size in reversed(sizes)
            for adapting in self._tiles.to_record(size)
        }

    def fits(self, tokens: int) -> bool:
        return tokens <= self._sizes[-1]

    def run(self, tokens: torch.Tensor, batch: PagedBatch, slots: list[int] | None) -> torch.Tensor:
        """The hidden states, which last until the next run."""
        count, attention = len(tokens), self._decoder.ops.attention
        size, heads = self._sizes[bisect_left(self._sizes, count)], self._heads[:count]
        self._inputs.copy_(self._padding)
        self._inputs[:, :count] = torch.stack((tokens, batch.positions, batch.rows))
        if slots:
            self._tiles.fill(slots, size)
        first, *others = self._pieces[size, bool(slots)]
        first.replay()
        for layer, cache, piece in zip(self._decoder.layers, self._caches, others, strict=True):
            heads.copy_(attention(heads, cache, layer.cache_scales, batch, layer.scoring))
            piece.replay()
        return self._hidden[:count]
