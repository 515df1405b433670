"""A plan as data. Sizes are in bytes."""

from dataclasses import dataclass

from smidgen.errors import SmidgenError


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


@dataclass(frozen=True, kw_only=True)
class RankPlan:
    shard: str
    weights: int
    adapter_slots: int
    state: int  # the penalties' counts, the page table and the rotation tables
    workspace: int  # of the largest step, and of the CUDA graphs
    overhead: int  # the CUDA context, libraries and the allocator's slack; on a CPU, the process itself
    kv_cache: int
    kv_bytes_per_token: int
    recurrent_state: int = 0
    images: int = 0  # the encoder cache, and on a GPU the vision tower's workspace
    host_cache: int = 0  # in the host's memory, so it is in no total

    @property
    def beside_cache(self) -> int:
        return self.weights + self.adapter_slots + self.state + self.workspace + self.images + self.overhead

    @property
    def total(self) -> int:
        return self.beside_cache + self.kv_cache + self.recurrent_state


@dataclass(frozen=True, kw_only=True)
class Plan:
    model: str
    task: str
    quantization: str  # as in Engine.info
    formats: list[str]  # how the layers' weights are coded, the commonest first
    dtype: str
    device: str  # "cpu", or the GPU's name
    device_bytes: int
    memory_fraction: float
    kernels: dict[str, str]  # as in Engine.info, if all pass their self-tests
    trades: list[str]  # what each of those that the config asks for does
    draft_head: str | None  # its kind, if the ranks hold one
    most_drafts: int  # for a request in a step
    replicas: int  # what follows is of each
    ranks: list[RankPlan]
    max_batch_size: int
    max_step_tokens: int
    kv_cache_tokens: int  # in every layer; a layer with a window keeps fewer of a long request
    state_slots: int  # for the recurrent states of running requests, and their snapshots
    host_cache_tokens: int  # in every layer
    host_cache_snapshots: int
    max_context: int
    wanted_context: int  # more than max_context, if memory cuts it
    requests: dict[int, int]  # how many run at once, by their length
    problem: str | None  # why it does not fit
    advice: list[str]  # changes, each of which would make it fit
    leaves_out_head: bool = False  # the checkpoint's own, for lack of memory

    @property
    def fits(self) -> bool:
        return self.problem is None

    @property
    def host_cache_summary(self) -> str:
        snapshots = f" and {self.host_cache_snapshots} snapshots" * bool(self.host_cache_snapshots)
        each = sum(rank.host_cache for rank in self.ranks)
        in_all = f", which is {gib(each * self.replicas)} for all replicas" * (self.replicas > 1)
        return f"the host cache holds {self.host_cache_tokens} tokens{snapshots} in {gib(each)} of host memory{in_all}"

    @property
    def summary(self) -> str:
        if self.problem:
            return self.problem + (f". It would fit with {', or '.join(self.advice)}" if self.advice else "")
        rank = max(self.ranks, key=lambda each: each.total)
        count = len(self.ranks)
        return (
            f"{f'for each of {self.replicas} replicas, ' * (self.replicas > 1)}"
            f"{gib(rank.weights)} of weights and {gib(rank.beside_cache - rank.weights)} beside them"
            f"{f' on the fullest of {count} ranks' * (count > 1)}, and a KV cache of {self.kv_cache_tokens} tokens, "
            f"in memory_fraction {self.memory_fraction:.2g} of {gib(self.device_bytes)} on {self.device}"
            f"{f'; {self.host_cache_summary}' * bool(self.host_cache_tokens)}"
        )


@dataclass
class Outcome:
    """For one of a server's models."""

    plan: Plan | None = None
    error: SmidgenError | None = None  # why it has no plan, or why it is refused
    is_refused: bool = False  # loading it would surely fail
    device_share: float = 1
    gpus: tuple[tuple[int, ...], ...] = ()  # of each replica, where there are several GPUs to choose from

    @property
    def fits(self) -> bool:
        return self.error is None and self.plan is not None and self.plan.fits
