"""Real Ray nodes that listen on loopback and contact nothing else."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from support.server import wait_for

# Every process that uses Ray needs these, the driver too.
ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: loopback, and no search for an outer address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",
}
# The head's API server asks the clouds' metadata addresses where it is, even with no dashboard and no statistics.
# And `ray start` joins a cluster only with clusters enabled, when it would swap 127.0.0.1 for an outer address.
RAY_START = """
from ray._private import ray_constants, services
from ray._private.node import Node
from ray.scripts.scripts import main
Node.start_api_server = Node.start_monitor = Node.start_log_monitor = lambda *args, **options: None
ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda address=None: "127.0.0.1"
main()
"""


class Nodes:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.address, self._folder, self._started = f"127.0.0.1:{self._port}", folder, []

    def add(self, *options, env=None):
        """Returns the node's top process once it is up. The first is the head."""
        head = ["--head", f"--port={self._port}", "--include-dashboard=false", f"--temp-dir={self._folder}"]
        command = [
            *(sys.executable, "-P", "-u", "-c", RAY_START, "start", "--block", "--disable-usage-stats"),
            *("--node-ip-address=127.0.0.1", "--object-store-memory=80000000", "--dashboard-agent-listen-port=0"),
            *("--min-worker-port=0", "--max-worker-port=0", *options),
            *([f"--address={self.address}"] if self._started else head),
        ]
        log = self._folder / f"node-{len(self._started)}.log"
        with log.open("w") as file:
            node = psutil.Popen(
                command, env=os.environ | ENVIRONMENT | (env or {}), stdout=file, stderr=file, stdin=subprocess.DEVNULL
            )
        self._started.append(node)
        wait_for(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None, 180)
        assert node.poll() is None, log.read_text()
        return node

    def close(self):
        for node in reversed(self._started):
            lose(node)


def lose(node):
    """Kill all of a node's processes at once."""
    if node.poll() is None:
        for process in [node, *node.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        node.wait()


@contextlib.contextmanager
def ray_nodes():
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:  # short, for its sockets
        nodes = Nodes(Path(folder))
        try:
            yield nodes
        finally:
            nodes.close()
