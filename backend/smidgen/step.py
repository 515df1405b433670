"""What the scheduler tells the runner, and hears back. Steps hold changes only, in flat lists."""

from dataclasses import dataclass, field

from smidgen.sampling import SamplingParams

PAGE_SIZE = 16  # tokens
SCRATCH_PAGE = 0  # padding tokens write here; no request is given it
NO_ADAPTER = -1  # in place of a slot
LAST_SAMPLED = -1  # stands for the token that the row sampled last, which the host has not seen yet


@dataclass(frozen=True)
class Admission:
    """A request takes a row, or returns to one after it was preempted."""

    row: int
    sampling: SamplingParams
    seed: int
    stop_ids: frozenset[int]
    tokens: list[int]  # its prompt, and what it has generated
    prompt_length: int
    is_long: bool = False  # beyond the model's short context, so all of it is rotated as longrope's long factors say
    adapter_slot: int = NO_ADAPTER


@dataclass
class Step:
    """Runs of tokens to compute, one for each request. The runs of a single token come first."""

    rows: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # the position of each run's first token
    counts: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # all the runs, end to end
    sampled: list[int] = field(default_factory=list)  # the runs that end in a new token
    scored: list[int] = field(default_factory=list)  # places in `tokens` whose successor's log-probability is wanted
    successors: list[int] = field(default_factory=list)
    alternatives: int = 0  # how many of the likeliest successors go with each
    new_pages: list[int] = field(default_factory=list)  # triples: row, index in the row, page
    admitted: list[Admission] = field(default_factory=list)
    installed_adapters: list[tuple[int, int]] = field(default_factory=list)  # a slot, and the id of its new adapter


@dataclass
class StepResult:
    tokens: list[int | None]  # one for each of `sampled`; None where the logits were not numbers
    logprobs: dict[int, tuple[float, dict[int, float]]]  # by place in `tokens`: its own, and the likeliest tokens'
    scores: list[float]  # one for each of `scored`
    top_scores: list[dict[int, float]] = field(default_factory=list)  # likewise, if the step has `alternatives`
