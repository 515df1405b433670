"""The actor that readies a node for one rank, and is the parent of its worker."""

import importlib.metadata
import os
import socket
from dataclasses import dataclass
from pathlib import Path

import ray

from smidgen.contracts.config import ModelConfig
from smidgen.engine.download import draft_folder, model_folder
from smidgen.errors import EngineError
from smidgen.files.model_folder import fingerprints, is_head
from smidgen.system.channels import Listener, watched
from smidgen.system.child_process import WORKER, ChildProcess


@dataclass(frozen=True, kw_only=True)
class NodeInfo:
    node_id: str
    name: str
    address: str
    gpus: list[str]
    versions: str


def versions() -> str:
    """What must be the same on every node."""
    return " and ".join(f"{name} {importlib.metadata.version(name).partition('+')[0]}" for name in ("smidgen", "torch"))


class Host:
    def node_info(self) -> NodeInfo:
        node_id = ray.get_runtime_context().get_node_id()
        address = ray.util.get_node_ip_address()
        name = f"{socket.gethostname()} ({address}, Ray node {node_id[:8]})"
        return NodeInfo(
            node_id=node_id,
            name=name,
            address=address,
            gpus=[str(gpu) for gpu in ray.get_gpu_ids()],
            versions=versions(),
        )

    def find_model(self, config: ModelConfig) -> tuple[Path, dict[str, bytes]]:
        folder = model_folder(config)
        return folder, fingerprints(folder)

    def find_draft_model(self, config: ModelConfig) -> tuple[Path | None, dict[str, bytes] | None]:
        """With fingerprints if it is a head, of which every rank takes a part."""
        folder = draft_folder(config)
        return folder, fingerprints(folder) if folder and is_head(folder) else None

    def listen(self, rank: int, secret: bytes) -> int:
        self._listener = Listener(ray.util.get_node_ip_address(), secret, [rank])
        return self._listener.port

    def run(self, settings: dict[str, str]) -> EngineError:
        """Hand the engine's connection to a worker, and return how that ended."""
        with self._listener:
            [engine] = self._listener.wait().values()
        environment = dict(os.environ)
        environment.pop("OMP_NUM_THREADS", None)  # Ray sets it to 1
        worker = ChildProcess(WORKER, watched(engine), environment | settings)
        worker.join()
        return worker.wait()
