"""Workers that are killed, stopped or hung while they serve."""

import asyncio
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from smidgen import Engine, EngineError, NotReady, Request, SamplingParams
from smidgen.system.child_process import ChildProcess
from support.dense_adapters import PROMPT, SCORED, DenseAdapters
from support.long_context import CONTEXT, ENDLESS, with_long_context
from support.server import running_server, wait_for
from support.triton_client import grpc_stream, tensors

pytestmark = pytest.mark.slow

SMALL = {"device": "cpu", "max_context": 256, "kv_cache_tokens": 256}
KILLED = "while serving: the worker process was killed by signal SIGKILL, which came from outside"


def workers_of(parent=None):
    children = (parent or psutil.Process()).children()
    return sorted((each for each in children if "smidgen.worker" in each.cmdline()), key=psutil.Process.create_time)


def test_an_engine_comes_back_with_its_adapters_until_it_is_given_up(faults, tiny_llama, tmp_path, caplog):
    dense = DenseAdapters(tiny_llama)
    adapters = {"first": dense.write(tmp_path / "first", 1), "third": dense.write(tmp_path / "third", 3)}
    faults.plant({"smidgen.runner.runner:Runner.forward": "hangs"}, armed=False)
    others = set(workers_of())

    def assert_back(restarts):
        wait_for(lambda: engine.ready, 120)
        assert (engine.restarts, engine.failure) == (restarts, None)
        for name, seed in ((None, None), ("first", 1), ("second", 2)):
            answer = engine.generate(PROMPT, lora_name=name, **SCORED)
            dense.assert_answer(seed, answer.token_ids, answer.logprobs)
        [worker] = set(workers_of()) - others
        return worker

    async def failures():
        """Of requests in a step, and waiting for their adapter, and of a question for the worker."""
        samplings = [SamplingParams(lora_name=name) for name in (None, "first", "third", "third")]
        calls = [anext(engine.stream(Request("a", sampling=sampling))) for sampling in samplings]
        errors = await asyncio.gather(*calls, asyncio.to_thread(engine.stats), return_exceptions=True)
        return {(type(error), str(error)) for error in errors}

    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    with Engine(folder, adapters=adapters, max_restarts=2, **SMALL) as engine:
        for path in folder.iterdir():
            path.touch()  # which changes no content
        engine.load_adapter("second", dense.write(tmp_path / "second", 2))
        shutil.rmtree(tmp_path / "second")  # what was loaded must not depend on its source
        assert_back(0)

        faults.arm()
        with pytest.raises(EngineError, match=r"^while serving: a step has run for over 600 s, .*in hangs \(faults.py"):
            engine.generate("a")
        faults.arm(False)
        with pytest.raises(NotReady, match=r"^the model is restarting after a failure: while serving: a step has run"):
            engine.generate("a")

        assert_back(1).suspend()
        stopped = "while serving: the worker process was stopped by a signal, such as SIGSTOP"
        assert asyncio.run(failures()) == {(EngineError, stopped)}

        assert_back(2).kill()
        assert str(wait_for(lambda: engine.failure)) == f"{KILLED}. Given up, after 2 restarts in a row"
        assert re.findall(r"Restarting its workers in (\S+) s", caplog.text) == ["0.5", "1"]
    assert set(workers_of()) <= others


@pytest.mark.parametrize(
    ("function", "told"),
    [
        ("smidgen.scheduler:Scheduler.submit", r"a step has run for over 100 s, .*called from submit"),
        ("smidgen.runner.adapters:Adapters.load", r"loading an adapter: no progress for 90 s, in hangs"),
    ],
)
def test_a_hang_outside_a_step(faults, tiny_llama, tmp_path, function, told):
    DenseAdapters(tiny_llama).write(tmp_path / "first", 1)
    faults.plant({function: "hangs"})
    limits = {"step_timeout": 100, "stall_timeout": 90, "max_restarts": 0}
    with Engine(tiny_llama, adapter_sources=tmp_path, **limits, **SMALL) as engine:
        with pytest.raises(EngineError, match=f"^while serving: {told}"):
            engine.generate("a", lora_name="first")
        assert not engine.ready


def test_the_rank_that_hangs_is_named_and_other_files_are_not_served(faults, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    faults.plant({"smidgen.ranks.steps:Leader.receive": "hangs_with_the_gil"}, armed=False)
    with Engine(folder, tensor_parallel=2, step_timeout=100, **SMALL) as engine:
        engine.generate("a")
        with (folder / "model.safetensors").open("r+b") as weights:
            weights.seek(weights.seek(0, 2) // 8 * 4)
            weights.write(bytes(4))
        faults.arm()
        with pytest.raises(EngineError, match=r"^rank 1, while serving: .* for over 100 s, last seen in .*; rank 0 is"):
            engine.generate("a")
        assert "the model's files have changed" in str(wait_for(lambda: engine.failure, 120))


def test_a_server_recovers_and_then_gives_up_one_model_after_the_other(faults, tiny_llama, tmp_path):
    model, log = with_long_context(tiny_llama, tmp_path / "model"), tmp_path / "termination-log"
    for name, keys in (("first", "max_restarts: 1"), ("second", "max_restarts: 0")):
        (tmp_path / "models" / name).mkdir(parents=True)
        (tmp_path / "models" / name / "config.yaml").write_text(f"model: {model}\n{keys}")
    log.touch()
    faults.plant({"smidgen_kernels.attention.cpu_kernel:attention": "raises"})
    flags = "--model-repository", tmp_path / "models", "--device", "cpu", "--kv-cache-tokens", CONTEXT + 1024
    with running_server(*flags, env={"SMIDGEN_TERMINATION_LOG": str(log)}) as server, ThreadPoolExecutor() as threads:

        def generate(name, **settings):
            return server.post(f"/v2/models/{name}/generate", {"text_input": "a", "temperature": 0} | settings)

        assert "numba.attention [4/2 heads of 64]: RuntimeError: out of resource" in server.get("/v2/models/first").text
        assert server.metric("smidgen_kernel_fallbacks", "first") == 1
        parent, expected = psutil.Process(server.process.pid), generate("first").json()["text_output"]
        first, second = workers_of(parent)
        open_call = threads.submit(generate, "first", **ENDLESS)
        with grpc_stream(server) as stream:
            stream.send("first", tensors(text_input="a", stream=True, sampling_parameters=ENDLESS))
            wait_for(lambda: server.metric("smidgen_requests_running", "first") == 2)
            first.kill()
            with pytest.raises(InferenceServerException, match=f"INTERNAL: {KILLED}"):
                stream.until_final()
        assert open_call.result().status_code == 500 and KILLED in open_call.result().text
        for refused in (server.get("/v2/models/first/ready"), generate("first")):
            assert refused.status_code == 503 and KILLED in refused.text
        assert not tritonclient.grpc.InferenceServerClient(server.grpc_address).is_model_ready("first")
        assert generate("second").is_success and server.get("/v2/health/ready").is_success

        second.kill()
        server.wait_for(lambda: "second cannot be served" in server.log)
        server.wait_for(lambda: server.get("/v2/health/ready").is_success)
        assert generate("first").json()["text_output"] == expected
        assert server.metric("smidgen_worker_restarts_total", "first") == 1
        assert generate("second").status_code == 503

        workers_of(parent)[0].kill()
        assert server.process.wait(60) == 1
        assert "Traceback" not in server.log
    assert log.read_text().splitlines() == [
        "no model can be served",
        f"second: {KILLED}",
        f"first: {KILLED}. Given up, after 1 restart",
    ]


def test_a_worker_that_dies_in_a_subclasses_warm_up_is_restarted(tiny_llama):
    script = f"""
import psutil, smidgen, time
class Warmed(smidgen.Predictor):
    def load(self):
        super().load()
        psutil.Process().children()[0].kill()
        while self.engine.ready:
            time.sleep(0.01)
predictor = Warmed("tiny", {str(tiny_llama)!r}, device="cpu")
predictor.start()
predictor.stop()
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0 and f"tiny: {KILLED}. Restarting" in run.stderr, run.stderr


def test_a_kill_is_for_lack_of_memory_only_if_linux_has_counted_it(tmp_path, monkeypatch):
    monkeypatch.setattr("smidgen.system.host.CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text(f"{2**30}\n")
    (tmp_path / "memory.events").write_text("oom 7\noom_kill 3\n")
    monkeypatch.setattr("smidgen.system.child_process._OOM_SECONDS", 1)
    ours, theirs = socket.socketpair()
    with ours:
        process = ChildProcess("smidgen.worker", theirs)
        (tmp_path / "memory.events").write_text("oom 7\noom_kill 4\n")  # another process, some time before
        wait_for(lambda: process._oom_kills[0] == 4)
        process.kill()
        assert "memory" not in str(process.wait())
        (tmp_path / "memory.events").write_text("oom 8\noom_kill 5\n")
        assert re.match(r"out of memory on the host: .* at its limit of 1.00 GiB", str(process.wait()))
