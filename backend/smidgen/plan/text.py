"""A plan as people and programs read it."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

from smidgen.plan.report import Outcome, Plan, gib

_ROWS = {
    "weights": "weights",
    "adapter slots": "adapter_slots",
    "images": "images",
    "sampler state, tables": "state",
    "step workspace, graphs": "workspace",
    "context, overhead": "overhead",
    "KV cache": "kv_cache",
    "recurrent state": "recurrent_state",
    "total": "total",
    "and the host cache": "host_cache",
}
_NOT_CHECKED = (
    "the tokenizer and its chat template",
    "generation_config.json",
    "the adapters",
    "the tensors' values",
    "tensors that have no place in the model",
    "the kernels' self-tests",
)


def as_data(outcome: Outcome) -> dict[str, Any]:
    data: dict[str, Any] = {"fits": outcome.fits, "error": str(outcome.error) if outcome.error else None}
    if plan := outcome.plan:
        data |= dataclasses.asdict(plan) | {"gpus": outcome.gpus, "not_checked": list(_NOT_CHECKED)}
        data["ranks"] = [dataclasses.asdict(rank) | {"total": rank.total} for rank in plan.ranks]
    return data


def as_lines(outcome: Outcome) -> list[str]:
    if (plan := outcome.plan) is None:
        return [f"error: {outcome.error}"]
    by_kernel = itertools.groupby(sorted(plan.kernels, key=plan.kernels.__getitem__), plan.kernels.__getitem__)
    return [
        *([f"task     {plan.task}"] if plan.task != "generate" else []),
        f"format   {'unquantized' if plan.quantization == 'none' else plan.quantization}: {'; '.join(plan.formats)}",
        f"device   {plan.device}, {gib(plan.device_bytes)}, memory_fraction {plan.memory_fraction:.2g}",
        *_placement(plan, outcome.gpus),
        f"steps    in {plan.dtype}, up to {plan.max_batch_size} requests and {plan.max_step_tokens} tokens",
        *([f"drafts   up to {plan.most_drafts}, by the {plan.draft_head}"] if plan.draft_head else []),
        *(["drafts   not by the MTP head, which would leave too little memory"] if plan.leaves_out_head else []),
        *(f"{'' if n else 'kernels':9}{kind}: {', '.join(names)}" for n, (kind, names) in enumerate(by_kernel)),
        *(f"{'' if n else 'trades':9}{trade}" for n, trade in enumerate(plan.trades)),
        "",
        *_table(plan),
        "",
        *_verdict(plan),
        "",
        "Not checked, though each can stop the model from loading (smidgen check tries them):",
        *(f"    {each}" for each in _NOT_CHECKED),
    ]


def in_all(outcomes: Iterable[Outcome]) -> list[str]:
    """What several models take of the one host, which a plan for a named card cannot check."""
    plans = [each.plan for each in outcomes if each.plan and each.plan.host_cache_tokens]
    total = sum(plan.replicas * rank.host_cache for plan in plans for rank in plan.ranks)
    return [f"The host caches of all these models take {gib(total)} of host memory."] if len(plans) > 1 else []


def _placement(plan: Plan, gpus: tuple[tuple[int, ...], ...]) -> list[str]:
    lines = [f"replicas {plan.replicas}; the figures below are those of each"] if plan.replicas > 1 else []
    if gpus:
        lines.append(f"GPUs     {' | '.join(', '.join(map(str, of_replica)) for of_replica in gpus)}")
    return lines


def _table(plan: Plan) -> list[str]:
    """Neighbouring ranks that are alike share a column."""
    is_used = {
        "recurrent_state": plan.state_slots,
        "host_cache": plan.host_cache_tokens,
        "images": plan.ranks[0].images,
    }
    rows = {name: key for name, key in _ROWS.items() if is_used.get(key, True)}
    shown = [tuple(f"{getattr(rank, key) / 2**30:.2f}" for key in rows.values()) for rank in plan.ranks]
    columns = [["GiB", *rows]]
    for cells, alike in itertools.groupby(range(len(shown)), shown.__getitem__):
        first, *others = alike
        columns.append([f"ranks {first}-{others[-1]}" if others else f"rank {first}", *cells])
    return [f"{name:22}" + "".join(f"{cell:>12}" for cell in cells) for name, *cells in zip(*columns, strict=True)]


def _verdict(plan: Plan) -> list[str]:
    advice = [f"    {change}" for change in plan.advice]
    if not plan.fits:
        ending = "Any one of these would make it fit:" if advice else "No single change of a key would make it fit."
        return [f"It does not fit: {plan.problem}.", ending, *advice]
    requests = ", ".join(f"{count} of {length} tokens" for length, count in plan.requests.items())
    lines = [f"It fits, with a KV cache of {plan.kv_cache_tokens} tokens.", f"Requests at once: {requests}."]
    if plan.host_cache_tokens:
        lines.append(f"Beside it, {plan.host_cache_summary}.")
    if plan.max_context < plan.wanted_context:
        lines.append(f"The context is cut from {plan.wanted_context} to {plan.max_context} tokens.")
    return lines + (["Any one of these would give it more:", *advice] if advice else [])
