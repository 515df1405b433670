"""The torch reference of routing.

A pair is a token and one of its experts. The experts work on a row for each pair, sorted by expert.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F

from smidgen_kernels.norm.reference import Norm, add_norm


class Routing(NamedTuple):
    experts: torch.Tensor  # int32 [tokens, top_k]
    shares: torch.Tensor  # float32 [tokens, top_k]
    rows: torch.Tensor  # int32 [tokens, top_k]: each pair's row
    starts: torch.Tensor  # int32 [experts + 1]: each expert's first row, ending in the number of rows


class Scores(NamedTuple):
    """How logits become the scores by which experts are chosen and weighed."""

    sigmoid: bool = False  # or a softmax over all the routed experts
    groups: int = 1  # of consecutive experts, with a sigmoid. A group's score is the sum of its best two
    top_groups: int = 1
    scale: float = 1.0  # of the routed experts' shares


class Rule(NamedTuple):
    """How one layer's tokens are routed."""

    top_k: int
    normalize: bool  # the routed experts' shares add up to 1, before they are scaled
    shared: bool = False  # the last expert is the last of each token's `top_k`. Its share is the sigmoid of its logit
    ungated: bool = False  # unless it has no logit, and a share of 1
    scores: Scores = Scores()
    # Both are float32 [routed experts].
    bias: torch.Tensor | None = None  # of a softmax's logits. A sigmoid needs one, which counts only in the choice
    scales: torch.Tensor | None = None  # of the shares


class Router(NamedTuple):
    matrix: torch.Tensor  # [logits, inputs]. A sigmoid's logits stay in float32
    rule: Rule


def _best(merits: torch.Tensor, count: int) -> torch.Tensor:
    """Of those that tie, the first is taken."""
    return merits.argsort(dim=1, descending=True, stable=True)[:, :count]


def _in_best_groups(merits: torch.Tensor, scores: Scores) -> torch.Tensor:
    by_group = merits.unflatten(1, (scores.groups, -1))
    sums = by_group.topk(2).values.sum(2)
    is_out = torch.ones_like(sums, dtype=torch.bool).scatter_(1, _best(sums, scores.top_groups), False)
    return by_group.masked_fill(is_out[..., None], -torch.inf).flatten(1)


def _choose(logits: torch.Tensor, top_k: int, rule: Rule) -> tuple[torch.Tensor, torch.Tensor]:
    """The routed experts and their shares."""
    scores = rule.scores
    if scores.sigmoid:
        assert rule.bias is not None
        weights = logits.sigmoid()
        merits = weights + rule.bias
    else:
        merits = logits if rule.bias is None else logits + rule.bias
        weights = merits.softmax(1)
    experts = _best(_in_best_groups(merits, scores) if scores.groups > 1 else merits, top_k)
    shares = weights.gather(1, experts)
    if rule.normalize:
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20)  # every sigmoid may be 0
    if rule.scales is not None:
        shares = shares * rule.scales[experts]
    return experts, shares * scores.scale


def route(logits: torch.Tensor, rule: Rule) -> Routing:
    logits = logits.float()
    count = logits.shape[1] + rule.ungated
    routed = count - rule.shared
    experts, shares = _choose(logits[:, :routed], rule.top_k - rule.shared, rule)
    if rule.shared:
        experts = F.pad(experts, (0, 1), value=routed)
        shares = F.pad(shares, (0, 1), value=1) if rule.ungated else torch.cat((shares, logits[:, -1:].sigmoid()), 1)
    by_expert, pairs = experts.flatten().sort(stable=True)
    starts = torch.searchsorted(by_expert, torch.arange(count + 1, device=logits.device), out_int32=True)
    rows = pairs.argsort().view_as(experts).int()
    return Routing(experts.int(), shares, rows, starts)


def norm_and_choose(
    x: torch.Tensor, residual: torch.Tensor, branch_weight: torch.Tensor | None, norms: tuple[Norm, ...], router: Router
) -> tuple[torch.Tensor, ...]:
    """The sum, each token's experts, their shares, and the sum through each RMSNorm. The router reads the last."""
    normed, totals = zip(*(add_norm(x, residual, branch_weight, norm, None) for norm in norms), strict=True)
    logits = F.linear(normed[-1].float(), router.matrix.float())
    routing = route(logits if router.rule.scores.sigmoid else logits.to(x.dtype), router.rule)
    return totals[0], routing.experts, routing.shares, *normed


def dispatch(x: torch.Tensor, routing: Routing, orders: torch.Tensor | None) -> torch.Tensor:
    """Each pair's row of x. `orders` is [experts, inputs]: the columns as each expert wants them."""
    pairs = routing.rows.flatten().argsort()
    rows = x[pairs // routing.rows.shape[1]]
    return rows if orders is None else rows.gather(1, orders[routing.experts.flatten()[pairs]].long())


def route_and_dispatch(
    x: torch.Tensor,
    logits: torch.Tensor,
    rule: Rule,
    orders: torch.Tensor | None,
    route: Callable[..., Routing] = route,
    dispatch: Callable[..., torch.Tensor] = dispatch,
) -> tuple[torch.Tensor, ...]:
    """The rows, and then the fields of the routing."""
    routing = route(logits, rule)
    return dispatch(x, routing, orders), *routing


def each_expert(
    x: torch.Tensor,
    starts: torch.Tensor,
    experts: Sequence[Callable[[torch.Tensor], torch.Tensor]],
    own: range | None = None,
) -> torch.Tensor:
    """Each expert on its own rows. It reads `starts` on the host, which a CUDA graph cannot record.

    If the experts are only those of `own`, the other rows of the result mean nothing.
    """
    edges = (starts[own.start : own.stop + 1] if own else starts).tolist()
    spans = zip(experts, pairwise(edges), strict=True)
    # Copied, because a kernel is compiled anew for an address that is aligned differently.
    results = [run(x[start:end].clone()) for run, (start, end) in spans if start < end]
    if not results:  # no token chose one of them, and a whole MLP's result is as wide as its input
        return torch.zeros_like(x)
    y = torch.cat(results)
    return F.pad(y, (0, 0, edges[0], len(x) - edges[-1])) if own else y


def combine(y: torch.Tensor, routing: Routing, own: range | None = None) -> torch.Tensor:
    """With `own`, the rows of other experts are left out, whatever they hold."""
    pairs = y[routing.rows] * routing.shares[..., None]
    if own:
        is_other = (routing.experts < own.start) | (routing.experts >= own.stop)
        pairs = pairs.masked_fill(is_other[..., None], 0)
    return pairs.sum(1).to(y.dtype)
