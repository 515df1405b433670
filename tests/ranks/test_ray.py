"""One model on two real Ray nodes, and what KServe's workerSpec asks for."""

import hashlib
import importlib.util
import json
import logging
import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
from safetensors.torch import load_file

from smidgen import CheckpointError, ConfigError, Engine
from smidgen.commands.main import main
from smidgen.server.worker_spec import worker_spec_keys
from smidgen.tools.bench.random_dflash import write_random_dflash
from support.dense_adapters import PROMPT, SCORED, DenseAdapters
from support.models import COMMITTED, EXHAUSTIVE
from support.ray_nodes import ENVIRONMENT, lose, ray_nodes
from support.server import launched, serve_command, wait_for

MODEL = COMMITTED / "ct-llama-w4a16-asym-actorder"
COMMIT = "c" * 40
NODE = r"\S+ \(127\.0\.0\.1, Ray node (\w+)\)"


class Hub(BaseHTTPRequestHandler):
    """It has MODEL, and says only once which commit its branch is at."""

    def do_GET(self):
        revision, name = re.search(r"/(?:resolve|revision)/(\w+)/?([^?]*)", self.path).groups()
        self.server.branch_lookups += revision != COMMIT
        files = [{"rfilename": path.name} for path in MODEL.iterdir() if path.name != "expected.safetensors"]
        listing = json.dumps({"id": "org/model", "sha": COMMIT, "siblings": files})
        body = (MODEL / name).read_bytes() if name else listing.encode()
        self.send_response(200 if revision == COMMIT or self.server.branch_lookups <= 2 else 404)  # HEAD, then GET
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.branch_lookups = 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
def test_the_life_of_a_cluster(hub, tmp_path, monkeypatch, caplog):
    """One test, since each node takes seconds to start."""

    def own_cache(name):
        return {"HF_ENDPOINT": hub, "HF_HUB_CACHE": str(tmp_path / name), "HF_HUB_OFFLINE": "0", "HF_TOKEN": "none"}

    caplog.set_level(logging.INFO, "smidgen")
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with ray_nodes() as nodes, ThreadPoolExecutor(1) as pool:
        nodes.add("--num-cpus=1", "--num-gpus=0", env=own_cache("head"))
        with pytest.raises(ConfigError, match="is 2, which needs as many GPUs, but the Ray cluster has 0"):
            Engine(MODEL, tensor_parallel=2, device="cuda", ray_address=nodes.address).start()

        # The server waits for the second node. By then its folder has gone, so the nodes lack it.
        monkeypatch.setenv("RAY_NODE_COUNT", "2")
        folder = shutil.copytree(MODEL, tmp_path / "model")
        start = pool.submit(Engine(folder, tensor_parallel=2, ray_address=nodes.address).start)
        wait_for(lambda: "Waiting for Ray nodes: 1 of 2 have joined" in caplog.text or start.done(), 120)
        shutil.rmtree(folder)
        second = nodes.add("--num-cpus=1", "--num-gpus=0", env=own_cache("second"))
        with pytest.raises(CheckpointError, match=rf"^rank \d on {NODE}: there is no folder {folder}$"):
            start.result(180)

        injected = {"TENSOR_PARALLEL_SIZE": "2", "PIPELINE_PARALLEL_SIZE": "1", "RAY_ADDRESS": nodes.address}
        write_random_dflash(tmp_path / "dflash", json.loads((MODEL / "config.json").read_text()), block=2)
        flags = ("--max-context", "128", "--max-restarts", "0", "--draft-model", str(tmp_path / "dflash"))
        command = serve_command("org/model", "--device", "cpu", *flags)
        with launched(command, env=injected | own_cache("server")) as server:
            server.wait_until_ready()
            ranks = re.findall(rf"rank (\d) on {NODE}: process (\d+)", server.log)
            assert len({node for _, node, _ in ranks}) == 2
            assert "The DFlash head drafts" in server.log  # of which each rank has loaded a part
            for node in ("head", "second"):
                assert list((tmp_path / node).glob(f"*/snapshots/{COMMIT}/model.safetensors"))

            expected = load_file(MODEL / "expected.safetensors")
            prompt, greedy = expected["input_ids"].tolist(), expected["greedy"].tolist()
            body = {
                "inputs": [{"name": "input_ids", "datatype": "INT64", "shape": [len(prompt)], "data": prompt}],
                "outputs": [{"name": "output_ids"}],
                "parameters": {"temperature": 0, "max_tokens": len(greedy), "ignore_eos": True},
            }
            assert server.post("/v2/models/model/infer", body).json()["outputs"][0]["data"] == greedy

            workers = {rank: psutil.Process(int(pid)) for rank, _, pid in ranks}
            [lost] = [rank for rank, worker in workers.items() if second in worker.parents()]
            lose(second)
            assert server.process.wait(20) == 1
            assert re.match(
                f"model: rank {lost} on {NODE}, while serving: its node was lost", server.log.splitlines()[-1]
            )
            assert psutil.wait_procs(workers.values(), 10)[1] == []


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
@pytest.mark.skipif(not EXHAUSTIVE, reason="make test-ranks runs it")
def test_a_replica_on_each_node(tiny_llama, tmp_path, monkeypatch, caplog):
    def worker_of(replica):
        return psutil.Process(int(re.findall(rf"replica {replica}: process (\d+)", caplog.text)[-1]))

    def assert_answers():
        for salt in "ab":  # which sends it to the replica whose turn it is
            answer = engine.generate(PROMPT, lora_name="first", cache_salt=salt, **SCORED)
            dense.assert_answer(1, answer.token_ids, answer.logprobs)

    caplog.set_level(logging.INFO, "smidgen")
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    dense = DenseAdapters(tiny_llama)
    with ray_nodes() as nodes:
        _, second = (nodes.add("--num-cpus=1", "--num-gpus=0") for _ in range(2))
        keys = {"ray_address": nodes.address, "device": "cpu", "adapters": {"first": dense.write(tmp_path, 1)}}
        with pytest.raises(ConfigError, match=r"^data_parallel is 3 .* need 3 CPUs, but the Ray cluster has 2$"):
            Engine(tmp_path / "never looked for", data_parallel=3, **keys).start()

        monkeypatch.setenv("RAY_NODE_COUNT", "2")
        with Engine(tiny_llama, data_parallel=2, kv_cache_tokens=512, **keys) as engine:
            assert_answers()
            [on_second] = [replica for replica in (0, 1) if second in worker_of(replica).parents()]
            lose(second)
            wait_for(lambda: engine.ready_replicas == 1)
            assert_answers()

            # The other comes back, though the cluster is still a node short.
            wait_for(lambda: "Waiting for Ray nodes: 1 of 2" in caplog.text, 120)
            worker_of(1 - on_second).kill()
            wait_for(lambda: not engine.ready)
            wait_for(lambda: engine.ready, 180)
            assert_answers()

            nodes.add("--num-cpus=1", "--num-gpus=0")
            wait_for(lambda: engine.ready_replicas == 2, 180)
            assert_answers()
            workers = [worker_of(0), worker_of(1)]
        assert psutil.wait_procs(workers, 10)[1] == []


def test_without_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ConfigError, match=r"pip install '\.\[ray\]'"):
        Engine(MODEL, ray_address="auto").start()


@pytest.mark.parametrize(
    ("nodes", "keys"),
    [("", {}), ("1", {"tensor_parallel": 4}), ("2", {"tensor_parallel": 4, "ray_address": "auto"})],
)
def test_a_worker_spec_gives_config_keys(monkeypatch, nodes, keys):
    for name, value in (("RAY_NODE_COUNT", nodes), ("TENSOR_PARALLEL_SIZE", "4"), ("PIPELINE_PARALLEL_SIZE", "1")):
        monkeypatch.setenv(name, value)
    assert worker_spec_keys() == keys


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        ("2", "set the workerSpec's tensorParallelSize to 8 and its pipelineParallelSize to 1"),
        ("two", "PIPELINE_PARALLEL_SIZE must be a whole number (at least 1), not 'two'"),
    ],
)
def test_a_pipeline_is_refused(monkeypatch, capsys, pipeline, message):
    for name, value in (("RAY_NODE_COUNT", "2"), ("TENSOR_PARALLEL_SIZE", "4"), ("PIPELINE_PARALLEL_SIZE", pipeline)):
        monkeypatch.setenv(name, value)
    assert main(["serve", str(MODEL)]) == 1
    assert message in capsys.readouterr().err
