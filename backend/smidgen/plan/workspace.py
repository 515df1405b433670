"""What `runner.memory`'s largest step reserves on a GPU, found by replaying its large allocations.

Each function follows the code that it names. A variable here lives as long as the tensor of that name does there.
"""

from smidgen.plan.allocator import Allocator, Held
from smidgen.plan.rank_weights import RankWeights, SizedLayer, SizedProjection
from smidgen.runner.runner import SCORED_AT_ONCE

_REPEATS = 3  # of a kind of layer; after that, its tensors find the same blocks again


class _Replay:
    def __init__(self, weights: RankWeights, allocator: Allocator) -> None:
        self.allocator, self._weights, self._itemsize = allocator, weights, weights.target.dtype.itemsize

    def _new(self, rows: int, columns: int, itemsize: int | None = None) -> Held:
        return self.allocator.take(rows * columns * (itemsize or self._itemsize))

    def _project(self, projection: SizedProjection, rows: int, activated: int = 0) -> Held:
        """Projection.__call__. `activated` is the width after its activation, if it has one."""
        outputs = []
        for matrix in projection.matrices:
            operands = [self._new(rows, projection.inputs)] if projection.gathers else []
            if matrix.rounds_inputs:
                operands.append(self._new(rows, projection.inputs, 1))
            if matrix.is_expanded:
                operands += [self._new(matrix.outputs, projection.inputs, size) for size in (1, 4, self._itemsize)]
            outputs.append(self._new(rows, matrix.outputs))
            del operands
        if len(outputs) > 1:
            outputs.append(self._new(rows, sum(matrix.outputs for matrix in projection.matrices)))
        return self._new(rows, activated) if activated and not projection.matrices[0].applies_gate else outputs[-1]

    def _attend(self, layer: SizedLayer, tokens: int) -> tuple[Held, Held]:
        qkv = self._project(layer.qkv, tokens)
        queries = self._new(tokens, layer.output.inputs)
        del qkv
        _attended = self._new(tokens, layer.output.inputs)
        return queries, self._project(layer.output, tokens)

    def _mlp(self, layer: SizedLayer, tokens: int) -> Held:
        """Mlp.__call__, or Experts.__call__."""
        rows, hidden = tokens * (layer.top_k or 1), layer.up.inputs
        dispatched = self._new(rows, hidden) if layer.top_k else None
        activated = self._project(layer.up, rows, layer.down.inputs)
        result = self._project(layer.down, rows)
        del dispatched, activated
        return self._new(tokens, hidden) if layer.top_k else result

    def forward(self, tokens: int) -> Held:
        """Decoder.forward"""

        def hidden() -> Held:
            return self._new(tokens, self._weights.spec.hidden_size)

        _x, _residual = hidden(), hidden()
        for layer in self._weights.layers * _REPEATS:
            _normed, total = hidden(), hidden()
            _queries, attended = self._attend(layer, tokens)
            _x, _residual = attended, total
            _normed, _residual = hidden(), hidden()
            _x = self._mlp(layer, tokens)
        return (hidden(), hidden())[0]

    def prompt_buffers(self, tokens: int) -> list[Held]:
        """PromptGraphs.__init__"""
        spec, heads = self._weights.spec, len(self._weights.shard.heads)
        return [self._new(tokens, width) for width in (spec.hidden_size, heads * spec.head_size)]

    def logits(self, rows: int) -> Held | None:
        """Decoder.logits"""
        weights, shard = self._weights, self._weights.shard
        _hidden, _own = self._new(rows, weights.spec.hidden_size), self._project(weights.head, rows)
        if shard.rank:
            return None
        if shard.size > 1:
            _parts = [self._new(rows, len(shard.vocabulary)) for _ in range(shard.size)]
            _joined = self._new(rows, weights.spec.vocab_size)
        return self._new(rows, weights.spec.vocab_size, 4)

    def score(self, rows: int) -> None:
        """Runner._score"""
        if _logits := self.logits(rows):
            self._new(rows, self._weights.spec.vocab_size, 4)

    def sample(self, rows: int) -> None:
        """Sampler.sample and Adjustments.apply, with log-probabilities and penalties in every row."""

        def floats() -> Held:
            return self._new(rows, self._weights.spec.vocab_size, 4)

        def mask() -> Held:
            return self._new(rows, self._weights.spec.vocab_size, 1)

        if _logits := self.logits(rows):
            _logprobs = (floats(), floats())[-1]
            _seen, _chosen = floats(), floats()
            _repeated = (mask(), floats(), floats(), floats())[-1]
            _chosen = (mask(), floats())[-1]


def step_bytes(
    weights: RankWeights, draft: RankWeights | None, sampled: int, tokens: int, prompt_graph_tokens: int
) -> int:
    """With each model's pool, which its largest graphs fill. Without graphs, `prompt_graph_tokens` is 0."""
    step, pools, _buffers = _Replay(weights, Allocator()), 0, list[Held]()
    for each in filter(None, (weights, draft)) if prompt_graph_tokens else ():
        launched, recorded = _Replay(each, step.allocator), _Replay(each, Allocator())
        _buffers += launched.prompt_buffers(prompt_graph_tokens)
        for rows in (prompt_graph_tokens, sampled):
            launched.forward(rows)  # the run before it is recorded
            recorded.forward(rows)
        pools += recorded.allocator.reserved
    _hidden = step.forward(tokens)
    step.score(min(SCORED_AT_ONCE, tokens))
    step.sample(sampled)
    if draft:
        _Replay(draft, step.allocator).forward(tokens)
    return step.allocator.reserved + pools
