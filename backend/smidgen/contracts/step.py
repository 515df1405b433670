"""What the scheduler tells the runner, and hears back. Steps hold changes only, in flat lists."""

import sys
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from smidgen.contracts.images import PromptImage
from smidgen.contracts.sampling import SamplingParams

if TYPE_CHECKING:
    import numpy as np

NO_ADAPTER = -1  # in place of a slot
LAST_SAMPLED = -1  # stands for the token that the row sampled last, which the host has not seen yet
FROM_DRAFTER = 0  # holds the place of a draft that the device will make


@dataclass(frozen=True, kw_only=True)
class Admission:
    """A request takes a row, or returns to one after it was preempted."""

    row: int
    sampling: SamplingParams
    tokens: list[int]  # its prompt, and what it has generated
    prompt_length: int
    seed: int = 0
    stop_ids: frozenset[int] = frozenset()
    is_long: bool = False  # beyond the model's short context, so all of it is rotated as longrope's long factors say
    adapter_slot: int = NO_ADAPTER
    state_slot: int = 0  # of a model with recurrent layers; 0 is scratch
    pooled_from: int = 0  # the first position that counts, in a model that pools


class Snapshot(NamedTuple):
    """A prefill leaves its recurrent state, as it is before this position, in this slot."""

    position: int
    slot: int


class SharedPrefix(NamedTuple):
    """These rows have the same pages before this position, in the group that keeps every position.

    They have ended their prefills, or end them in this step. Some may sit the step out.
    """

    rows: list[int]
    end: int


@dataclass
class Drafts:
    """Of the runs that a step begins with. Each is a request's last token and its drafts, and all of it is sampled."""

    counts: list[int]  # of drafts: the drafter's runs and then the others, each with the greatest first
    unsettled: list[bool]  # whether its start lacks the drafts that its last step accepted, which only the device knows
    # Where the drafter drafts: the token before the last, or LAST_SAMPLED if the request is unsettled.
    previous: list[int] = field(default_factory=list)
    are_masked: bool = False  # a grammar rules some of the drafter's, so the host must see them before it can sample


@dataclass
class BlockCopies:
    """Between one of the device's pools and its tier on the host. Each is the source block, by the destination."""

    stores: dict[int, int] = field(default_factory=dict)  # to the host; these come first
    loads: dict[int, int] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.stores or self.loads)


class HostCopies(NamedTuple):
    """They begin once all earlier steps and copies have run, and go on beside their own step and later ones."""

    number: int  # counts from 1
    pages: BlockCopies
    states: BlockCopies


@dataclass(kw_only=True)
class Step:
    """Runs of tokens to compute, one for each request: first those of `drafts`, then other decodes, then prefills."""

    rows: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # the position of each run's first token
    counts: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # all the runs, end to end
    sampled: list[int] = field(default_factory=list)  # places in `tokens` after which a token is drawn, or pooled
    scored: list[int] = field(default_factory=list)  # places whose successor's log-probability is wanted
    successors: list[int] = field(default_factory=list)
    alternatives: int = 0  # how many of the likeliest successors go with each
    next_tokens: dict[int, int] = field(default_factory=dict)  # by the last place of a prefill that is not finished
    new_pages: list[int] = field(default_factory=list)  # in fours: cache group, row, index in the row, page
    shared: list[SharedPrefix] = field(default_factory=list)  # a tree; each comes before those within it
    state_copies: list[tuple[int, int]] = field(default_factory=list)  # from slot to slot, in order, before all else
    host_copies: HostCopies | None = None
    awaited_copies: int = 0  # the step begins only once the HostCopies up to this number are made, which may be its own
    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # by row
    images: dict[int, tuple[PromptImage, ...]] = field(default_factory=dict)  # of each prefill's prompt, by row
    admitted: list[Admission] = field(default_factory=list)
    installed_adapters: list[tuple[int, int]] = field(default_factory=list)  # a slot, and the id of its new adapter
    drafts: Drafts | None = None
    catch_up: "Step | None" = None  # the runs that the draft model lacks, and computes first

    @property
    def decode_runs(self) -> int:
        """How many runs come before the first prefill."""
        verifying = len(self.drafts.counts) if self.drafts else 0
        return verifying + self.counts[verifying:].count(1)


@dataclass
class StepResult:
    tokens: list[int | None]  # one for each of `sampled`; None where the logits were not numbers
    # By place in `tokens`: its own log-probability, and those of the likeliest tokens.
    logprobs: dict[int, tuple[float, dict[int, float]]] = field(default_factory=dict)
    scores: list[float] = field(default_factory=list)  # one for each of `scored`
    top_scores: list[dict[int, float]] = field(default_factory=list)  # likewise, if the step has `alternatives`
    accepted: list[int] = field(default_factory=list)  # one for each of the `counts` of its drafts
    pooled: "list[np.ndarray]" = field(default_factory=list)  # if the model pools: what each of `tokens` stands for


@dataclass(frozen=True)
class StepCosts:
    """In seconds, as measured on this device."""

    by_tokens: list[float]  # a decode step of that many tokens, with no context
    per_key: float  # for each position that one of them attends to
    by_drafting_rows: list[float]  # a pass of the draft model
    draft_context: int = 0  # the positions that it can compute, if there is one
    has_head: bool = False  # the drafter stores its keys after every step, so it never has to catch up
    draft_block: int = 0  # if its one pass makes all drafts: the positions that it writes, from the last token's
    most_keys_for_drafts: int = sys.maxsize  # rather than read more, a step reads each context once for a whole run

    @property
    def most_tokens(self) -> int:
        """In a step with drafts."""
        return len(self.by_tokens) - 1

    def seconds(self, tokens: int, keys: int) -> float:
        return self.by_tokens[tokens] + keys * self.per_key


@dataclass(frozen=True)
class PrefillCosts:
    """In seconds, as measured on this device."""

    sizes: list[int]  # that fill the matmuls' tiles, up to the largest step
    by_size: list[float]  # a step of that many tokens, without their attention
    per_pair: float  # of a prompt's token and a key that it attends to

    def seconds(self, tokens: int) -> float:
        """As of the next size."""
        return self.by_size[min(bisect_left(self.sizes, tokens), len(self.sizes) - 1)]
