"""How the models of one server divide a device. Sizes are fractions of its memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from smidgen.errors import ConfigError, EngineError, SmidgenError


@dataclass(frozen=True)
class Need:
    least: float  # with less, it surely fails
    likely: float  # with this it should run, with a short context
    most: float = 1  # it has no use for more
    optional: float = 0  # of `likely`: for a vision tower or an MTP head, which it leaves out if it must


@dataclass
class Division:
    shares: dict[str, float] = field(default_factory=dict)  # of the default memory_fraction
    refused: dict[str, SmidgenError] = field(default_factory=dict)


def divide(needs: Mapping[str, Need | None], stated: Mapping[str, float], default: float, memory: str) -> Division:
    """`stated` are the models that have a memory_fraction. The others get the `default` part of what those leave.

    Each gets what it needs and an equal part of the rest, as far as it has a use for that. One whose need is unknown
    gets an equal part of the whole. Where not all fit, the first ones do, and none makes way for what is optional.
    """
    division = Division()
    left = 1 - sum(stated.values())
    if left < -1e-9:
        listed = ", ".join(f"{name} has {fraction:g}" for name, fraction in stated.items())
        error = ConfigError(f"the memory_fractions of models that share a device add up to over 1: {listed}")
        division.refused = dict.fromkeys(stated, error)
        left = 1
    whole = default * max(left, 0)
    given = {name: whole / len(needs) for name, need in needs.items() if need is None}
    planned: list[str] = []
    left = whole - sum(given.values())
    left_at_best = whole
    for name, need in needs.items():
        if need is None:
            continue
        if need.least > left_at_best:
            others = ", ".join([*planned, *(each for each in stated if each not in division.refused)])
            division.refused[name] = EngineError(
                f"out of memory: it needs at least {need.least:.0%} of {memory}, and at most {left_at_best:.0%} is "
                f"left beside {others}. Serve fewer models together, or give each a memory_fraction"
            )
            continue
        planned.append(name)
        given[name] = min(need.likely - need.optional, left)
        left -= given[name]
        left_at_best -= need.least
    for name, need in needs.items():
        if need and name in planned and need.optional <= left:
            given[name] += need.optional
            left -= need.optional
    room = {name: max(need.most - given[name], 0) for name, need in needs.items() if need and name in planned}
    for served, name in enumerate(sorted(planned, key=room.__getitem__)):
        extra = left / (len(planned) - served)
        if served + 1 < len(planned):
            extra = min(extra, room[name])
        given[name] += extra
        left -= extra
    division.shares = {name: fraction / default for name, fraction in given.items()}
    return division
