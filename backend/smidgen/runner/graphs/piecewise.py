"""Piecewise CUDA graphs, for short steps with a prefill, which launches alone would make several times as long.

Only a mixer's core depends on how a step's tokens fall into runs. So all else is recorded, in pieces from one layer's
core to the next one's, and the cores are launched between them.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from smidgen.model.decoder import Decoder
from smidgen.model.forward import Cut, Hidden, LayerCache, Mixer
from smidgen.model.lora import LoraBatch
from smidgen.model.spec import ModelSpec
from smidgen.runner.graphs.recording import GraphInputs, Recorder

Forward = Callable[[GraphInputs, LoraBatch | None, Cut], Hidden]

_PIECE_BYTES = 2**17  # of GPU memory, outside torch's allocator; measured on an H100


def piecewise_graph_sizes(most: int) -> list[int]:
    """A step is padded to the next of these, which mostly completes the matmuls' last tile."""
    short = (16, 32, *range(64, 512, 64), *range(512, 1024, 128))
    long = (*range(1024, 2048, 256), *range(2048, 4096, 512), *range(4096, most, 1024))
    return sorted({min(size, most) for size in (*short, *long, most)} - {0})


def driver_bytes(sizes: list[int], served: ModelSpec, draft: ModelSpec | None, *, has_adapters: bool) -> int:
    """What the driver keeps for all of a rank's pieces."""
    pieces = (len(served.mixers) + 1) * (1 + has_adapters) + (len(draft.mixers) + 1 if draft else 0)
    return len(sizes) * pieces * _PIECE_BYTES


class _HandOver(NamedTuple):
    inputs: tuple[torch.Tensor, ...]
    output: torch.Tensor

    def first(self, tokens: int) -> "_HandOver":
        return _HandOver(tuple(each[:tokens] for each in self.inputs), self.output[:tokens])


class PiecewiseGraphs:
    def __init__(self, forward: Forward, decoder: Decoder, recorder: Recorder, *, sizes: list[int], taps: int) -> None:
        self._mixers = decoder.mixers
        self._sizes = sizes
        longest = sizes[-1]
        self._padding = torch.from_numpy(recorder.padding(longest)).to(recorder.device)
        self._inputs = self._padding.clone()
        self._tiles = recorder.adapter_tiles(longest)
        new_zeros = partial(torch.zeros, dtype=decoder.ops.target.dtype, device=recorder.device)
        self._hidden = Hidden(
            last=new_zeros(longest, decoder.spec.hidden_size),
            taps=tuple(new_zeros(longest, decoder.spec.hidden_size) for _ in range(taps)),
        )
        # A piece leaves a core's inputs here, and the next one finds its result. Mixers that are alike share them.
        kinds = {(mixer.core_inputs, mixer.core_output) for mixer, _ in self._mixers}
        self._hand_over = {
            (inputs, output): _HandOver(
                tuple(new_zeros(longest, *each) for each in inputs), new_zeros(longest, *output)
            )
            for inputs, output in kinds
        }

        def cut(mixer: Mixer, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
            hand_over = self._hand_over[mixer.core_inputs, mixer.core_output].first(len(inputs[0]))
            for kept, given in zip(hand_over.inputs, inputs, strict=True):
                kept.copy_(given)
            recorder.cut()
            return hand_over.output

        def run(size: int, lora: LoraBatch | None) -> None:
            hidden = forward(GraphInputs(*self._inputs[:, :size]), lora, cut)
            for kept, result in zip((self._hidden.last, *self._hidden.taps), (hidden.last, *hidden.taps), strict=True):
                kept[:size].copy_(result)

        self._pieces = {
            (size, bool(lora)): recorder.record(partial(run, size, lora), kind=None if lora else self)[0]
            for size in reversed(sizes)
            for lora in self._tiles.to_record(size)
        }

    def fits(self, tokens: int) -> bool:
        return tokens <= self._sizes[-1]

    def run(self, tokens: torch.Tensor, caches: Sequence[LayerCache], slots: list[int] | None) -> Hidden:
        count = len(tokens)
        size = self._sizes[bisect_left(self._sizes, count)]
        batch = caches[0].batch
        self._inputs.copy_(self._padding)
        self._inputs[:3, :count] = torch.stack((tokens, batch.positions, batch.rows))
        if slots:
            self._tiles.fill(slots, size)
        hand_overs = {kind: whole.first(count) for kind, whole in self._hand_over.items()}
        first, *others = self._pieces[size, bool(slots)]
        first.replay()
        for (mixer, cache), piece in zip(self._mixers, others, strict=True):
            inputs, output = hand_overs[mixer.core_inputs, mixer.core_output]
            output.copy_(mixer.core(inputs, caches[cache]))
            piece.replay()
        return self._hidden.first(count)
