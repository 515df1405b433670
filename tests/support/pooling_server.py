"""A server with an embedder, a reranker, a classifier and a chat model. Its workers are threads, to start sooner."""

import contextlib
import sys
from pathlib import Path

import pytest

from support import poolers
from support.server import launched

KEY = "a-key"


@contextlib.contextmanager
def pooling_server(folder, env=None):
    poolers.write_embedder(folder / "embedder")
    poolers.write_reranker(folder / "reranker")
    poolers.write_classifier(folder / "labels", poolers.LABELS, appends_end=True)
    poolers.write_causal(folder / "chat")
    for model in list(folder.iterdir()):
        (model / "config.yaml").write_text("model: .\nmax_batch_size: 4\nmax_queue: 4\nkv_cache_tokens: 2048")
    (folder / "api-key").write_text(KEY)
    flags = ["--model-dir", folder, "--device", "cpu", "--disable-kernels", "all", "--api-key-file", folder / "api-key"]
    flags += ["--http-port", 0, "--grpc-port", 0, "--predictor", "support.pooling_hook:Hooked"]
    command = [sys.executable, "-m", "support.pooling_server", "serve", *flags]
    with launched(command, Path(__file__).parents[1], env) as server:
        server.http_options = {"headers": {"authorization": f"Bearer {KEY}"}}
        server.wait_until_ready()
        yield server


if __name__ == "__main__":
    from smidgen.commands.main import main
    from support.worker_thread import run_workers_in_threads

    run_workers_in_threads(pytest.MonkeyPatch())
    sys.exit(main())
