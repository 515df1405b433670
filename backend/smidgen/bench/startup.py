"""From launching `smidgen serve` to its readiness probe's first yes."""

import http.client
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing

from smidgen.config import ModelConfig
from smidgen.errors import EngineError

LOOPBACK = "127.0.0.1"


def _free_ports() -> tuple[int, int]:
    with socket.create_server((LOOPBACK, 0)) as first, socket.create_server((LOOPBACK, 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


def _is_ready(port: int) -> bool:
    try:
        with closing(http.client.HTTPConnection(LOOPBACK, port, timeout=5)) as connection:
            connection.request("GET", "/v2/health/ready")
            return connection.getresponse().status == 200
    except OSError:
        return False


def _seconds_to_ready(config: ModelConfig, kernel_cache: str) -> float:
    http_port, grpc_port = _free_ports()
    flags = [f"--{key}={value}" for key, value in config.model_dump(exclude_defaults=True, exclude={"model"}).items()]
    flags += [f"--host={LOOPBACK}", f"--http-port={http_port}", f"--grpc-port={grpc_port}"]
    environment = os.environ | {"TRITON_CACHE_DIR": kernel_cache, "NUMBA_CACHE_DIR": kernel_cache}
    command, start = [sys.executable, "-m", "smidgen", "serve", config.model, *flags], time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            while not _is_ready(http_port):
                if server.poll() is not None:
                    raise EngineError(f"the server exited with code {server.returncode} before it was ready")
                time.sleep(0.1)
            return time.perf_counter() - start
        finally:
            server.terminate()


def cold_and_warm(config: ModelConfig) -> dict[str, float]:
    """Two starts that share a kernel cache, which is empty at first."""
    with tempfile.TemporaryDirectory() as kernel_cache:
        return {f"{state}_seconds": _seconds_to_ready(config, kernel_cache) for state in ("cold", "warm")}
