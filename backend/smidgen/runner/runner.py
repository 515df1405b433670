"""`forward` and `sample` queue a step's work on the device and return at once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch

from smidgen.model.adapter_slots import Adapting
from smidgen.model.decoder import Decoder
from smidgen.ops import INVALID_TOKEN, PagedBatch
from smidgen.runner.adapters import Adapters
from smidgen.runner.graphs import DecodeGraphs
from smidgen.runner.sampler import Sampler
from smidgen.runner.token_filters import AwaitMasks
from smidgen.runner.transfer import Download, upload
from smidgen.step import LAST_SAMPLED, PAGE_SIZE, SCRATCH_PAGE, Step, StepResult

SCORED_AT_ONCE = 128  # bounds the logits that prompt log-probabilities need


class Runner:
    def __init__(self, decoder: Decoder, max_batch_size: int, max_context: int, adapters: Adapters | None) -> None:
        self.decoder, self.max_batch_size, self.adapters = decoder, max_batch_size, adapters
        self.device, self.group = decoder.ops.target.device, decoder.group
        # A graph pads its step, so either all ranks use them or none.
        self._uses_graphs = self.group.smallest(int(decoder.ops.fit_cuda_graphs and self.group.fits_cuda_graphs))
        self._sampler = Sampler(decoder.ops, max_batch_size, decoder.spec.vocab_size)
        # The extra row belongs to the tokens that pad a graph.
        table_shape = (max_batch_size + 1, -(-max_context // PAGE_SIZE))
        self._page_table = torch.full(table_shape, SCRATCH_PAGE, dtype=torch.int32, device=self.device)
        self._no_chunks = torch.zeros(1, dtype=torch.int32, device=self.device)
        # What each row's positions are moved by in the rotation tables.
        self._rotation_offsets = torch.zeros(max_batch_size + 1, dtype=torch.int32, device=self.device)
        self._caches: list[torch.Tensor] = []
        self._graphs: DecodeGraphs | None = None
        self.hidden = torch.empty(0)  # of the last step's tokens
        self._slots: list[int] | None = None  # likewise, if any has an adapter

    @property
    def kv_bytes_per_token(self) -> int:
        spec, kv_heads = self.decoder.spec, len(self.decoder.shard.kv_heads)
        return 2 * len(spec.layers) * kv_heads * spec.head_size * self.decoder.ops.target.cache_dtype.itemsize

    def allocate_cache(self, pages: int, graph_sizes: list[int]) -> None:
        """Replace the KV cache, and the graphs, which hold its address."""
        spec, ops = self.decoder.spec, self.decoder.ops
        self._graphs, self.hidden = None, torch.empty(0)
        shape = (2, pages + 1, PAGE_SIZE, len(self.decoder.shard.kv_heads), spec.head_size)
        dtype = ops.target.cache_dtype
        self._caches = [torch.empty(shape, dtype=dtype, device=self.device) for _ in self.decoder.layers]
        if self._uses_graphs and graph_sizes:
            slots = self.adapters.slots if self.adapters else None
            self._graphs = DecodeGraphs(self._decode, graph_sizes, self.max_batch_size, self.device, slots)

    def forward(self, step: Step) -> None:
        for admission in step.admitted if self.group.rank == 0 else ():
            self._sampler.admit(admission)
        if step.admitted and (short_context := self.decoder.spec.short_context):
            offsets = {admission.row: short_context * admission.is_long for admission in step.admitted}
            rows, amounts = upload(self.device, list(offsets), list(offsets.values()))
            self._rotation_offsets[rows] = amounts
        if step.new_pages:
            rows, indexes, pages = upload(self.device, *(step.new_pages[column::3] for column in range(3)))
            self._page_table[rows, indexes] = pages
        if self.adapters:
            self.adapters.begin(step)
            self._slots = self.adapters.slots_of(step)
        singles = step.counts.count(1)
        if self._graphs and singles == len(step.rows):
            self.hidden = self._graphs.run(step.tokens, step.starts, step.rows, self._slots)
            return
        firsts = np.cumsum([0, *step.counts])
        host_positions = np.arange(firsts[-1]) + np.repeat(step.starts - firsts[:-1], step.counts)
        tokens, positions, rows, chunk_starts = upload(
            self.device, step.tokens, host_positions, np.repeat(step.rows, step.counts), firsts[singles:]
        )
        batch = PagedBatch(positions, rows, self._page_table, PAGE_SIZE, singles, chunk_starts)
        self.hidden = self._run(
            tokens, batch, self.adapters.for_layers(self._slots) if self.adapters and self._slots else None
        )

    def sample(self, step: Step, masks: AwaitMasks | None = None) -> Callable[[], StepResult]:
        """Follows `forward` of the same step. The function returned waits for the device.

        Only rank 0 samples, and its result alone has anything in it.
        """
        results = self._score(step) if step.scored else {}
        rows = [step.rows[run] for run in step.sampled]
        if rows:
            ends = list(accumulate(step.counts))
            positions = [step.starts[run] + step.counts[run] for run in step.sampled]
            if (logits := self.logits([ends[run] - 1 for run in step.sampled])) is not None:
                results |= self._sampler.sample(logits, rows, positions, masks)
            self.group.broadcast(self._sampler.last_tokens)
        download = Download(results)

        def wait() -> StepResult:
            host, logprobs = download.wait(), {}
            for place, (index, count) in enumerate(host.get("wanted", [])):
                likeliest = zip(host["top_tokens"][place][:count], host["top_logprobs"][place], strict=False)
                logprobs[index] = host["logprobs"][place], dict(likeliest)
            tokens = [None if token == INVALID_TOKEN else token for token in host.get("tokens", [])]
            top_scores = map(dict, map(zip, host.get("top_successors", []), host.get("top_scores", [])))
            return StepResult(tokens, logprobs, host.get("scores", []), list(top_scores))

        return wait

    def logits(self, places: Sequence[int]) -> torch.Tensor | None:
        """After these tokens of the last step, which are in order. Only rank 0 gets them, but all ranks must ask."""
        hidden = self.hidden if len(places) == len(self.hidden) else self.hidden[upload(self.device, places)[0]]
        if self.adapters and (slots := self._slots):
            return self.decoder.logits(hidden, self.adapters.for_head([slots[place] for place in places]))
        return self.decoder.logits(hidden)

    def _score(self, step: Step) -> dict[str, torch.Tensor]:
        successors, firsts = upload(self.device, step.successors)[0], range(0, len(step.scored), SCORED_AT_ONCE)
        parts = defaultdict[str, list[torch.Tensor]](list)
        for first in firsts:
            if (logits := self.logits(step.scored[first : first + SCORED_AT_ONCE])) is not None:
                logits = logits.log_softmax(1)
                parts["scores"].append(logits.gather(1, successors[first : first + SCORED_AT_ONCE, None].long())[:, 0])
                if step.alternatives:
                    likeliest = logits.topk(min(step.alternatives, logits.shape[1]))
                    parts["top_scores"].append(likeliest.values)
                    parts["top_successors"].append(likeliest.indices)
                del logits  # before the next are computed
        return {name: torch.cat(each) for name, each in parts.items()}

    def _decode(
        self, tokens: torch.Tensor, positions: torch.Tensor, rows: torch.Tensor, adapting: Adapting | None
    ) -> torch.Tensor:
        batch = PagedBatch(positions, rows, self._page_table, PAGE_SIZE, len(tokens), self._no_chunks)
        return self._run(tokens, batch, adapting)

    def _run(self, tokens: torch.Tensor, batch: PagedBatch, adapting: Adapting | None) -> torch.Tensor:
        tokens = torch.where(tokens == LAST_SAMPLED, self._sampler.last_tokens.index_select(0, batch.rows), tokens)
        rotation_rows = batch.positions
        if self.decoder.spec.short_context:
            rotation_rows = rotation_rows + self._rotation_offsets.index_select(0, batch.rows)
        return self.decoder.forward(tokens, batch, rotation_rows, self._caches, adapting)
