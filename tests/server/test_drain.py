"""SIGTERM in the middle of calls, whose readers are slow, stalled or gone."""

import asyncio
import collections
import contextlib
import http.client
import itertools
import json
import select
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grpc
import psutil
import pytest
import tritonclient.grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from smidgen.server.transport.send_queues import wait_for_delivery
from support.server import running_server, wait_for
from support.triton_client import grpc_stream, tensors, text_of

NAME = "tiny"
MODEL = f"/v2/models/{NAME}"
TWO_BS = {"max_tokens": 2, "logit_bias": {98: 100}}
SHORT = {"text_input": "a"} | TWO_BS
LARGE = 12 * 10**6  # as gated.py has it
LARGE_CALL = service_pb2.ModelInferRequest(model_name=NAME, parameters={"text_input": {"string_param": "a"}})


@pytest.fixture
def server(long_llama, tmp_path):
    flags = [long_llama, "--model-name", NAME, "--predictor", "gated:Gated", "--drain-seconds", 600]
    flags += ["--device", "cpu", "--kv-cache-tokens", 2048]
    with running_server(*flags, cwd=Path(__file__).parent, env={"GATE_FILE": str(tmp_path / "gate")}) as server:
        yield server


def answered(server):
    return server.metric("smidgen_requests_total", NAME, adapter="", outcome="ok")


@contextlib.contextmanager
def large_answer(port):
    """Gives the future of a gRPC call."""
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.max_receive_message_length", -1)]) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        yield stub.ModelInfer.future(LARGE_CALL, metadata=[("x-hook", "large")])


@contextlib.contextmanager
def slow_line(port):
    """Gives the port of a relay that holds a large answer up twice, and the two events that let it go on.

    First the client's frames wait, so flow control keeps the answer in gRPC. Then its end waits in the server's kernel.
    """
    past_start, to_end = threading.Event(), threading.Event()
    passed = collections.Counter()  # bytes, by source

    def pass_on(source, sink, is_held, event):
        with contextlib.suppress(OSError):
            while chunk := source.recv(2**16):
                if is_held():
                    event.wait()
                passed[source] += len(chunk)
                sink.sendall(chunk)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def relay():
        with listener.accept()[0] as near, socket.socket() as far:
            far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**15)
            far.connect(("127.0.0.1", port))
            upstream = (near, far, lambda: passed[far] > 10**4, past_start)
            threading.Thread(target=pass_on, args=upstream, daemon=True).start()
            pass_on(far, near, lambda: passed[far] > LARGE - 3 * 10**5, to_end)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        try:
            yield listener.getsockname()[1], past_start, to_end
        finally:
            past_start.set()
            to_end.set()


def test_whatever_came_before_sigterm_is_answered_in_full(server):
    gate = {"x-hook": "gate"}
    scoring = {"prompt": ["abc"] * 32, "echo": True, "logprobs": 1, "max_tokens": 1}
    details = {"inputs": "abc", "parameters": {"decoder_input_details": True, "max_new_tokens": 1}}
    inputs = tensors(text_input="a", sampling_parameters=TWO_BS)
    with (
        ThreadPoolExecutor(3) as threads,
        grpc_stream(server, gate) as stream,  # it stays open, and must not hold up the exit
        slow_line(server.grpc_port) as (relay_port, past_start, to_end),
        large_answer(relay_port) as unread_over_grpc,
        tritonclient.grpc.InferenceServerClient(server.grpc_address) as client,
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.http_port, timeout=60)) as uploader,
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.http_port, timeout=60)) as reader,
    ):
        upload = json.dumps(SHORT).encode()
        uploader.request("POST", f"{MODEL}/generate", upload[:5], {"Content-Length": str(len(upload))})
        reader.request("POST", f"{MODEL}/generate", upload, {"x-hook": "large"})
        unread = reader.getresponse()
        wait_for(lambda: answered(server) == 2)
        scored = threads.submit(server.post, "/v1/completions", scoring, headers=gate)
        detailed = threads.submit(server.post, "/generate", details, headers=gate)
        unary = threads.submit(client.infer, NAME, inputs, headers=gate)
        stream.send(NAME, inputs)
        server.wait_for(lambda: server.log.count("at the gate") == 35)

        server.process.terminate()
        server.wait_for(lambda: server.get("/v2/health/ready").status_code == 503)
        assert server.post(f"{MODEL}/generate", SHORT).status_code == 503
        stream.send(NAME, inputs)
        with pytest.raises(InferenceServerException, match="UNAVAILABLE: the server is shutting down"):
            stream.receive()
        Path(psutil.Process(server.process.pid).environ()["GATE_FILE"]).touch()
        assert scored.result().status_code == 200
        assert [len(choice["logprobs"]["tokens"]) for choice in scored.result().json()["choices"]] == [4] * 32
        assert len(detailed.result().json()["details"]["prefill"]) == 3
        assert text_of(unary.result()) == text_of(stream.receive()) == "abb"
        uploader.send(upload[5:])
        assert json.load(uploader.getresponse())["text_output"] == "abb"

        # Each slow reader alone keeps the server up, for longer than it gives one whose time has run out.
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(2.5)
        assert len(json.load(unread)["text_output"]) == 1 + LARGE
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(3)
        past_start.set()
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(23)  # left to itself, gRPC drops a reader after 20 s
        to_end.set()
        assert len(unread_over_grpc.result().raw_output_contents[0]) == 4 + 1 + LARGE
        assert server.process.wait(60) == 0
    assert "Traceback" not in server.log and "ERROR" not in server.log


@contextlib.contextmanager
def stalled_reader(server):
    """A gRPC call whose reader stops after 1 MB, which blocks the server's write. At the end it hangs up."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        large_answer(listener.getsockname()[1]) as call,
        listener.accept()[0] as near,
        socket.create_connection(("127.0.0.1", server.grpc_port)) as far,
    ):
        far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**15)
        passed = 0
        while passed < 10**6:
            assert not call.done()
            for source in select.select([near, far], [], [], 1)[0]:
                chunk = source.recv(2**16)
                assert chunk
                (far if source is near else near).sendall(chunk)
                passed += len(chunk)
        yield


def test_a_reader_that_hangs_up_is_no_error_and_a_stalled_one_is_cut_off(server):
    for _ in range(40):  # gRPC takes only some hang-ups for a failed write
        with stalled_reader(server):
            pass
    with stalled_reader(server):
        server.process.terminate()
        server.wait_for(lambda: "SIGTERM" in server.log)
        server.process.terminate()
        assert server.process.wait(30) == 0  # gRPC would wait for the reader's 60 s
    assert "Traceback" not in server.log and "ERROR" not in server.log


def test_connections_that_are_never_empty_together_do_not_hold_up_the_exit():
    probed = [SimpleNamespace(has_unsent_bytes=itertools.cycle(turns).__next__) for turns in ([1, 0], [0, 1])]
    seconds_left = iter(range(10, -1, -1))
    asyncio.run(wait_for_delivery(probed, seconds_left.__next__))
    assert next(seconds_left) == 9
