"""The real hub client, against a small hub on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer

import pytest

from smidgen import CheckpointError, ConfigError, ModelConfig
from smidgen.engine.download import model_folder
from support.hub import HubHandler

COMMITS = {"main": "a" * 40, "4bit": "b" * 40}
INDEX = json.dumps({"weight_map": {"x": "model-1.safetensors", "y": "model-2.safetensors"}})
NEEDED = {"config.json", "tokenizer.json", "model.safetensors.index.json", "model-1.safetensors", "model-2.safetensors"}
FILES = NEEDED | {"pytorch_model.bin", "consolidated.safetensors", "vocab.json", "onnx/model.safetensors", "remote.py"}
SCRIPT = """
import logging, os, sys
from smidgen import ModelConfig, SmidgenError
from smidgen.engine.download import model_folder
logging.basicConfig()
logging.getLogger("smidgen").setLevel("INFO")
try:
    print(model_folder(ModelConfig(model=sys.argv[1], revision=sys.argv[2] or None)))
except SmidgenError as error:
    sys.exit(str(error))
"""


class Hub(HubHandler):
    def do_GET(self):
        route = re.match(r"/(?:api/models/)?org/(\w+)/(?:resolve|revision)/(\w+)/?([^?]*)", self.path)
        repo, revision, name = route.groups() if route else (None, None, None)
        commit = COMMITS.get(revision, revision)
        if repo not in ("open", "gated"):
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        if repo == "gated" and self.headers["Authorization"] != "Bearer test-token":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if commit not in COMMITS.values():
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        listing = json.dumps({"id": repo, "sha": commit, "siblings": [{"rfilename": file} for file in FILES]})
        body = (INDEX if name.endswith("index.json") else f"{name} at {commit}" if name else listing).encode()
        self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body)


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(hub, tmp_path):
    """In a process of its own, since the client reads its variables when it is imported."""

    def fetch(model, revision="", **variables):
        env = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        env |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", **variables}
        return subprocess.run([sys.executable, "-c", SCRIPT, model, revision], env=env, capture_output=True, text=True)

    return fetch


def test_only_the_needed_files_of_the_revision_come_and_then_work_offline(fetch, hub):
    online = fetch("org/open", "4bit")
    folder = online.stdout.strip()
    assert folder.endswith(COMMITS["4bit"]), online.stderr
    assert set(os.listdir(folder)) == NEEDED
    assert "Downloading model-2.safetensors (2 of 2)" in online.stderr

    hub.shutdown()
    hub.server_close()
    assert fetch("org/open", "4bit").stdout == online.stdout
    assert fetch("org/open", "4bit", HF_HUB_OFFLINE="1").stdout == online.stdout
    os.remove(f"{folder}/model-2.safetensors")
    assert "is not wholly in the cache" in fetch("org/open", "4bit", HF_HUB_OFFLINE="1").stderr


def test_a_gated_model_needs_the_token(fetch):
    assert "org/gated is gated: accept its terms on the hub, and set HF_TOKEN" in fetch("org/gated").stderr
    assert fetch("org/gated", HF_TOKEN="test-token").stdout.strip().endswith(COMMITS["main"])


@pytest.mark.parametrize(
    ("model", "revision", "variables", "message"),
    [
        ("org/absent", "", {}, "org/absent is neither a folder nor a model on the hub"),
        ("org/open", "8bit", {}, "org/open has no revision '8bit'"),
        ("org/open", "", {"HF_HUB_OFFLINE": "1"}, "cannot be downloaded: HF_HUB_OFFLINE is set"),
        ("not an id", "", {}, "is neither a folder nor a hub id"),
    ],
)
def test_a_failed_download_is_explained(fetch, model, revision, variables, message):
    result = fetch(model, revision, **variables)
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_folders(tmp_path):
    assert model_folder(ModelConfig(model=tmp_path)) == tmp_path
    with pytest.raises(CheckpointError, match="there is no folder"):
        model_folder(ModelConfig(model=tmp_path / "absent"))
    with pytest.raises(ConfigError, match="revision applies only to a hub id"):
        model_folder(ModelConfig(model=tmp_path, revision="main"))
