"""What the engine and its worker process say to each other.

The engine runs `python -m smidgen.worker FD`, where FD is one end of a socket pair, and both wrap their end in a
`multiprocessing.connection.Connection`. The engine sends Load, then any number of Submit, Abort and AskStats. The
worker answers with Progress, SelfTest and Log until Ready, then with Outputs, Stats and StepBegins, and sends a
Heartbeat throughout. Failed is its last word. It exits when the engine's end closes.

With several ranks, each has such a connection (over TCP, if it is on another machine), and only rank 0 is sent
requests. While they start, the engine passes each Posted on to all of them.
"""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from smidgen.contracts.config import ModelConfig
from smidgen.contracts.images import TAKES_ONLY_TEXT, DropPixels, HoldPixels, ImageSpec, PromptImage
from smidgen.contracts.sampling import SamplingParams
from smidgen.errors import EngineError, SmidgenError

if TYPE_CHECKING:
    import numpy as np

FinishReason = Literal["stop", "length"]
Trust = Literal["all", "faults", "none"]  # which results in the kernels' self-test cache stand


@dataclass(frozen=True)
class Place:
    """A worker's place among the ranks of a model."""

    rank: int
    addresses: list[str]  # where each rank listens
    local_rank: int  # among the ranks on its machine
    local_size: int
    secret: bytes = field(repr=False)  # opens the channel of the Steps

    @property
    def size(self) -> int:
        return len(self.addresses)

    @property
    def address(self) -> str:
        return self.addresses[self.rank]


@dataclass(frozen=True)
class Load:
    config: ModelConfig
    folder: Path
    device_share: float = 1  # of the default memory fraction, where several models share a device
    place: Place | None = None  # unless it is alone
    faulty_kernels: dict[str, str] = field(default_factory=dict)  # they have ended a worker, for this cause
    trust: Trust = "all"
    draft_folder: Path | None = None  # of a head, or of a draft model, which only rank 0 loads
    always_draft: bool = False  # whether or not it pays, so that a benchmark can time a verification


@dataclass(frozen=True)
class Posted:
    """Something that the other ranks need in order to connect."""

    key: str
    value: bytes


@dataclass(frozen=True)
class AdapterFiles:
    """A PEFT adapter as it lies on disk. It is sent whole, so that every rank gets the same, on any machine."""

    name: str  # for errors
    settings: dict[str, Any]  # adapter_config.json
    weights: bytes = field(repr=False)
    is_pickle: bool  # adapter_model.bin, and not adapter_model.safetensors


@dataclass(frozen=True)
class Merge:
    weights: tuple[float, ...]  # one for each adapter
    method: Literal["linear", "ties", "dare_linear", "dare_ties"] = "linear"
    density: float = 1.0
    majority_sign: Literal["total", "frequency"] = "total"


@dataclass(frozen=True)
class LoadAdapter:
    """To every rank, which puts it in its host cache while steps go on, and answers with AdapterLoaded."""

    adapter_id: int  # never used twice
    parts: list[AdapterFiles]  # several are merged
    merge: Merge | None = None


@dataclass(frozen=True)
class WeightsPiece:
    """On the wire, a LoadAdapter's weights go ahead of it in these, so that other messages can pass between them."""

    part: int
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class AdapterLoaded:
    adapter_id: int
    nbytes: int  # in this rank's host cache
    error: str | None = None  # why it was refused


@dataclass(frozen=True)
class DropAdapter:
    """To rank 0, once every request that names it has finished or was aborted. It passes it on to the others."""

    adapter_id: int


@dataclass(frozen=True)
class AdapterUse:
    adapter_id: int  # every rank has loaded it
    key: str  # a hash of its content, which names its slot and its pages


@dataclass(frozen=True)
class Submit:
    """A request that the engine has checked: its ids are in the vocabulary, and it fits the context."""

    request_id: int
    prompt_ids: list[int]
    sampling: SamplingParams
    max_tokens: int
    stop_ids: frozenset[int]  # stop_token_ids, and the model's EOS ids unless they are ignored
    adapter: AdapterUse | None = None
    grammar: str | None = None  # which the checker has passed
    tenant: str = ""  # each has a fair share and a prefix cache of its own
    call_id: int | None = None  # the same for the choices and prompts of one call, which share a turn
    pooled_from: int = 0  # the first position that counts, in a model that pools
    images: tuple[PromptImage, ...] = ()  # in their order; the worker holds their pixels


@dataclass(frozen=True)
class Vocabulary:
    """To rank 0, before the first request with a grammar; and to the grammar checker."""

    tokenizer_json: str = field(repr=False)
    size: int  # the model's or the tokenizer's, whichever is larger
    eos_ids: tuple[int, ...]


@dataclass(frozen=True)
class CheckGrammar:
    check_id: int
    grammar: str


@dataclass(frozen=True)
class GrammarChecked:
    check_id: int
    complaint: str | None


@dataclass(frozen=True)
class Abort:
    """Free a request, if it is still there. Outputs that were under way may still name it."""

    request_id: int


@dataclass(frozen=True)
class AskStats:
    pass


@dataclass(frozen=True)
class Progress:
    phase: str
    done: int
    total: int
    unit: str = ""

    @property
    def count(self) -> str:
        return f"{self.done} of {self.total} {self.unit}".strip() if self.total > 1 else ""

    def __str__(self) -> str:
        return f"{self.phase} ({self.count})" if self.count else self.phase


@dataclass(frozen=True)
class SelfTest:
    """A kernel is about to run in its self-test. With no kernel: it has returned, and the device is sound."""

    kernel: str = ""
    problem: str = ""

    def __str__(self) -> str:
        return f"{self.kernel} {self.problem}".strip()


@dataclass(frozen=True)
class Heartbeat:
    """From a thread of its own, several times a second."""

    steps: int = 0  # that it has run
    task: int | None = None  # numbers each step and each message of the main thread; None while it has nothing to do
    where: str = ""  # that thread is
    adapter_task: int | None = None  # likewise, for the thread that loads adapters
    adapter_where: str = ""


@dataclass(frozen=True)
class Log:
    level: int
    text: str


@dataclass(frozen=True)
class Ready:
    """The model as it was loaded. Sizes in bytes are those of all its ranks together.

    In Engine.info, the batch, the cache and weight_bytes are those of all replicas together.
    """

    device: str  # "cpu", or the GPU's name
    dtype: str
    quantization: str
    vocab_size: int
    max_context: int
    max_batch_size: int
    kv_cache_tokens: int
    kv_cache_blocks: int  # which the metrics count as pages
    kv_bytes_per_token: int
    weight_bytes: int
    step_weight_bytes: int  # what one step reads: all weights but an untied embedding table
    kernels: dict[str, str]  # operation: the kernel that runs it
    fallbacks: list[str]  # each kernel that failed its self-test, with the cause
    images: ImageSpec | None = None
    why_no_images: str = TAKES_ONLY_TEXT  # without `images`
    compile_seconds: float = 0  # or loading compiled kernels
    self_test_seconds: float = 0  # beyond that
    window_shares: dict[int, float] = field(default_factory=dict)  # of kv_bytes_per_token, by the layers' window
    pooled_width: int = 0  # of the vector that a request gets in place of tokens, if the model pools


@dataclass
class Outputs:
    """What one step produced. `request_ids` and `token_ids` pair up, and a request's tokens lie side by side.

    `logprobs` and `top_logprobs` are keyed by the place in those lists, and the rest by request id.
    """

    request_ids: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: dict[int, float] = field(default_factory=dict)  # when sampling.logprobs is not None
    top_logprobs: dict[int, dict[int, float]] = field(default_factory=dict)  # likewise; the likeliest first
    prompt_logprobs: dict[int, list[float]] = field(default_factory=dict)  # with the first token, when asked for
    prompt_top_logprobs: dict[int, list[dict[int, float]]] = field(default_factory=dict)  # likewise
    cached_tokens: dict[int, int] = field(default_factory=dict)  # with the first token, after a prefix-cache hit
    queue_seconds: dict[int, float] = field(default_factory=dict)  # with the first token: until it was first admitted
    finished: dict[int, FinishReason] = field(default_factory=dict)  # with the last token, a stop id included
    pooled: "dict[int, np.ndarray]" = field(default_factory=dict)  # in place of tokens: the request is over
    failed: dict[int, str] = field(default_factory=dict)  # after any tokens: the request is over, for this cause
    refused: dict[int, str] = field(default_factory=dict)  # likewise, by its own fault


@dataclass(frozen=True)
class Stats:
    """Those of several replicas add up."""

    running: int
    waiting: int
    pages_in_use: int
    total_pages: int
    preemptions: int
    prefix_hit_tokens: int
    adapter_slots_in_use: int = 0
    verifications: int = 0  # each of one request's drafts in one step
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    host_hit_tokens: int = 0  # those of prefix_hit_tokens that came from the host cache
    host_bytes_in_use: int = 0

    def __add__(self, other: "Stats") -> "Stats":
        return Stats(*(getattr(self, each.name) + getattr(other, each.name) for each in fields(self)))

    def counters(self) -> "Stats":
        """What is left of them when the worker has gone."""
        kept = {name: getattr(self, name) for name in _COUNTERS}
        return Stats(running=0, waiting=0, pages_in_use=0, total_pages=0, **kept)


# The fields of Stats that only grow.
_COUNTERS = (
    "preemptions",
    "prefix_hit_tokens",
    "verifications",
    "drafted_tokens",
    "accepted_tokens",
    "host_hit_tokens",
)


@dataclass(frozen=True)
class StepBegins:
    """Unasked, since a worker answers nothing during a step, which may take minutes."""

    stats: Stats


class Crash(EngineError):
    """A worker has ended, hung or lost its device by its own doing. During a SelfTest, that is the kernel's fault."""


@dataclass(frozen=True)
class Failed:
    error: SmidgenError


ToWorker = (
    Load
    | Posted
    | Submit
    | Abort
    | AskStats
    | LoadAdapter
    | WeightsPiece
    | DropAdapter
    | HoldPixels
    | DropPixels
    | Vocabulary
    | CheckGrammar
)
FromWorker = (
    Posted
    | Progress
    | SelfTest
    | Heartbeat
    | Log
    | Ready
    | Outputs
    | AdapterLoaded
    | Stats
    | StepBegins
    | GrammarChecked
    | Failed
)
