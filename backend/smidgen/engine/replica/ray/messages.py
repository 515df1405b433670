"""What the engine and the driver say to each other: Wanted; then any Log, Seats, and each rank's Ended; or Failed."""

from dataclasses import dataclass, field
from pathlib import Path

from smidgen.contracts.config import ModelConfig
from smidgen.errors import EngineError


@dataclass(frozen=True)
class Wanted:
    config: ModelConfig  # it names an absolute folder, or a hub id with its commit
    folder: Path | None  # the server's own copy. None only asks whether all replicas fit, and is answered with no seats
    secret: bytes = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Seat:
    """Where a rank's worker will run, once the engine has connected."""

    node: str
    address: str
    port: int
    folder: Path
    has_own_gpu: bool
    draft_folder: Path | None  # on its node, if it reads one


@dataclass(frozen=True)
class Seats:
    by_rank: list[Seat]


@dataclass(frozen=True)
class Ended:
    rank: int
    how: EngineError
