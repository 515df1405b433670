"""What the scheduler tells the runner, and hears back. Steps hold changes only, in flat lists."""

from dataclasses import dataclass, field

from smidgen.sampling import SamplingParams

PAGE_SIZE = 16  # tokens
SCRATCH_PAGE = 0  # padding tokens write here; no request is given it
NO_ADAPTER = -1  # in place of a slot
LAST_SAMPLED = -1  # stands for the token that the row sampled last, which the host has not seen yet
FROM_DRAFT_MODEL = 0  # holds the place of a draft that the device will make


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
class Drafts:
    """Of the requests that a step begins with. Each has a sampled run for its last token, and one for each draft."""

    counts: list[int]  # of drafts, the greatest first
    unsettled: list[bool]  # whether its starts lack the drafts that its last step accepted, which only the device knows
    # Where the draft model drafts: the token before the last, or LAST_SAMPLED if the request is unsettled.
    previous: list[int] = field(default_factory=list)


@dataclass
class Step:
    """Runs of tokens to compute, one for each request and each draft. The runs of a single token come first."""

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
    drafts: Drafts | None = None
    catch_up: "Step | None" = None  # the runs that the draft model lacks, and computes first


@dataclass
class StepResult:
    tokens: list[int | None]  # one for each of `sampled`; None where the logits were not numbers
    logprobs: dict[int, tuple[float, dict[int, float]]]  # by place in `tokens`: its own, and the likeliest tokens'
    scores: list[float]  # one for each of `scored`
    top_scores: list[dict[int, float]] = field(default_factory=list)  # likewise, if the step has `alternatives`
    accepted: list[int] = field(default_factory=list)  # one for each of the `counts` of its drafts


@dataclass(frozen=True)
class StepCosts:
    """In seconds, as measured on this device."""

    by_tokens: list[float]  # a step of that many single tokens, with no context
    per_key: float  # for each position that one of them attends to
    by_drafting_rows: list[float]  # a pass of the draft model
    draft_context: int = 0  # the positions that it can compute, if there is one

    @property
    def most_tokens(self) -> int:
        """In a step with drafts."""
        return len(self.by_tokens) - 1

    def seconds(self, tokens: int, keys: int) -> float:
        return self.by_tokens[tokens] + keys * self.per_key
