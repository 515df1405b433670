"""What the images in a step change in the decoder: their tokens' embeddings, rope positions and masks."""

from dataclasses import dataclass, field
from functools import cached_property

import torch

from smidgen.ops.block_attention import Block


@dataclass(frozen=True, kw_only=True)
class ImageBatch:
    places: torch.Tensor  # of the images' tokens among the step's
    features: torch.Tensor  # [places, 1 + deepstack, hidden]
    pad_id: int | None = None
    rope_sections: tuple[int, int, int] | None = None
    rope_shifts: torch.Tensor | None = None  # [tokens, 3]: from each rope position to its time, row and column
    # An image's tokens attend to each other in the layers that have blocks.
    windowed_blocks: tuple[Block, ...] = ()
    full_blocks: tuple[Block, ...] = ()
    _rotations: dict[int, torch.Tensor] = field(default_factory=dict)  # by the table, which layers share

    @property
    def deepstack(self) -> int:
        return self.features.shape[1] - 1

    def in_place_of(self, embeddings: torch.Tensor) -> torch.Tensor:
        return embeddings.index_copy_(0, self.places, self.features[:, 0])

    def padded(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens if self.pad_id is None else tokens.index_fill(0, self.places, self.pad_id)

    def after_layer(self, index: int, tokens: int) -> torch.Tensor:
        """What the residual stream gains after one of the first `deepstack` layers."""
        gain = self.features.new_zeros(tokens, self.features.shape[2])
        return gain.index_copy_(0, self.places, self.features[:, 1 + index])

    def rotation(self, table: torch.Tensor, rope_positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A rope table and each token's row in it. With M-RoPE the pairs turn by different positions."""
        if self.rope_shifts is None:
            return table, rope_positions
        if id(table) not in self._rotations:
            by_pair = (rope_positions[:, None] + self.rope_shifts).index_select(1, self._axes(table.shape[2]))
            self._rotations[id(table)] = table.gather(0, by_pair.long()[:, None].expand(-1, 2, -1))
        return self._rotations[id(table)], self._own_rows

    @cached_property
    def _own_rows(self) -> torch.Tensor:
        assert self.rope_shifts is not None
        return torch.arange(len(self.rope_shifts), dtype=torch.int32, device=self.places.device)

    def _axes(self, pairs: int) -> torch.Tensor:
        """The pairs take time, row and column in turn. Once an axis has had its share, time takes its place."""
        assert self.rope_sections
        order = torch.arange(pairs, device=self.places.device)
        _, rows, columns = self.rope_sections
        axes = order % 3
        return axes * (order < 3 * ((axes == 1) * rows + (axes == 2) * columns))
