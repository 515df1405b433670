"""What the largest step reserves on a GPU, by a formula with a margin. Serving measures it instead."""

import torch

from smidgen.model.draft_head import HeadSpec
from smidgen.plan.weights import RankWeights
from smidgen.runner.runner import SCORED_AT_ONCE

_LOGIT_COPIES = 7  # in float32, with log-probabilities and penalties in every row
_HIDDEN_COPIES = 5  # the residual stream, its norm and a branch, before and after a sum
_MARGIN = 1.1  # torch's allocator can reuse a block only for what fits into it


def _forward_bytes(weights: RankWeights, tokens: int) -> int:
    itemsize = weights.target.dtype.itemsize
    activations = tokens * (_HIDDEN_COPIES * weights.spec.hidden_size + weights.widest) * itemsize
    return activations + weights.largest_expanded * (1 + torch.float32.itemsize + itemsize)  # codes, values, result


def _logit_bytes(weights: RankWeights, rows: int) -> int:
    """Only rank 0 joins the ranks' parts and samples."""
    shard = weights.shard
    vocab_size = weights.spec.vocab_size
    own = rows * len(shard.part_of(vocab_size)) * weights.target.dtype.itemsize
    return own if shard.rank else own + rows * vocab_size * _LOGIT_COPIES * torch.float32.itemsize


def step_bytes(models: list[RankWeights], *, tokens: int, sampled: int, graph_tokens: int) -> int:
    """The served model comes first. Each has a pool for its graphs, which the largest, of `graph_tokens`, fills."""
    launched = max(_forward_bytes(weights, tokens) for weights in models)
    pools = sum(_forward_bytes(weights, graph_tokens) for weights in models) if graph_tokens else 0
    logits = 0 if models[0].spec.pooling else _logit_bytes(models[0], max(sampled, min(SCORED_AT_ONCE, tokens)))
    return int(_MARGIN * (launched + pools + logits))


def head_bytes(served: RankWeights, head: HeadSpec, *, requests: int, verified: int) -> int:
    """What a draft head adds: each row's state, and the logits of its largest pass, which its graphs keep."""
    itemsize = served.target.dtype.itemsize
    drafts = min(requests * max(head.block, 1), verified if head.block else verified // 2)
    logits = drafts * served.spec.vocab_size * (itemsize + torch.float32.itemsize)
    return requests * head.hidden_size * itemsize + logits
