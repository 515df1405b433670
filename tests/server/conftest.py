from pathlib import Path

import pytest
import tritonclient.grpc

from support.long_context import CONTEXT, with_long_context
from support.server import running_server, wait_for


@pytest.fixture(scope="session")
def long_llama(tiny_llama, tmp_path_factory):
    return with_long_context(tiny_llama, tmp_path_factory.mktemp("long"))


@pytest.fixture(scope="session")
def server(long_llama, tmp_path_factory):
    """Serves `tiny` through hooks.Hooked, beside two models that cannot be served."""
    repository = tmp_path_factory.mktemp("repository")
    for name, config in {
        "tiny": f"model: {long_llama}\ndtype: float32\nkv_cache_tokens: {CONTEXT + 1024}",
        "misspelt": "model: a/b\ndtyp: auto",
        "absent": "model: ./weights",
    }.items():
        (repository / name).mkdir()
        (repository / name / "config.yaml").write_text(config)
    flags = "--model_dir", repository, "--predictor", "hooks:Hooked", "--device", "cpu"
    with running_server(*flags, cwd=Path(__file__).parent) as server:
        yield server


@pytest.fixture
def client(server):
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        yield client


@pytest.fixture
def wait_until_running(server):
    """Waits until `tiny` runs so many requests; at none, also until every page is back."""

    def wait(count):
        wait_for(lambda: server.metric("smidgen_requests_running", "tiny") == count)
        wait_for(
            lambda: (
                (pages := server.metric("smidgen_kv_pages_in_use", "tiny")) is not None and bool(pages) == bool(count)
            )
        )

    return wait
