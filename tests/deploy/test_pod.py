"""The rendered pods, run as local processes."""

import base64
import json
import os
import re
import shutil
import subprocess

import httpx
import pytest
import tritonclient.grpc
from prometheus_client.parser import text_string_to_metric_families

from deploy.controller import pods_of
from deploy.kubelet import Container
from deploy.queries import chart_queries
from deploy.tools import PATH, example, find, run, tool
from support.adapters import write_adapter
from support.models import write_llama
from support.server import wait_for
from support.triton_client import grpc_stream, is_final, streamed_texts, tensors, text_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """The CPU kernels, which the later pods then need not compile."""
    return tmp_path_factory.mktemp("compiled")


def follow(notes, server, **variables):
    """The texts that the notes' two calls give, with the server's ports in place of the forwarded ones."""
    tool("curl"), tool("grpcurl")
    notes = notes.replace("127.0.0.1:8080", f"127.0.0.1:{server.http_port}")
    notes = notes.replace("127.0.0.1:8081", server.grpc_address)
    rest, grpc = (
        json.loads(subprocess.check_output(call, shell=True, env=variables | {"PATH": PATH}))
        for call in re.findall(r"^  ((?:grp)?curl .*)$", notes, re.M)
    )
    assert grpc["outputs"][0]["name"] == "text_output"
    return rest["text_output"].encode(), base64.b64decode(grpc["rawOutputContents"][0])[4:]


def test_the_default_values_answer_over_grpc_and_drain(clients, smollm2, compiled, tmp_path):
    objects, name = clients.render(), "web-smollm2"
    [pod] = pods_of(clients, objects, name)
    container = Container(pod, objects, tmp_path)
    container.path("/data/numba").symlink_to(compiled)
    cached = smollm2.parents[1]  # in place of the download
    shutil.copytree(cached, container.path("/data/hub") / cached.name, symlinks=True, copy_function=os.symlink)

    with container.started(HF_HUB_OFFLINE="1") as server:
        assert container.passes("readinessProbe") and container.passes("livenessProbe")
        for text in follow(clients.notes(), server):
            assert text.startswith(b"Once upon a time") and len(text) > len(b"Once upon a time")
        container.pre_stop()
        question = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
        sampling = {"temperature": 0, "max_tokens": 100, "ignore_eos": True}
        with grpc_stream(server) as stream:
            inputs = tensors(text_input=question, stream=True, sampling_parameters=sampling, return_finish_reason=True)
            stream.send(name, inputs)
            first = stream.receive()
            assert not is_final(first)
            server.process.terminate()
            wait_for(lambda: not container.passes("readinessProbe"))
            assert container.passes("livenessProbe")
            results = [first, *stream.until_final()]
        assert "Paris" in "".join(map(text_of, results))
        assert results[-1].as_numpy("finish_reason")[0] == b"length"
        assert server.process.wait(container.grace_seconds) == 0
        assert all(json.loads(line) for line in server.log.splitlines())
    assert any(compiled.iterdir())


def test_with_secrets_and_adapters_the_monitor_scrapes_every_metric_in_use(clients, every_option, compiled, tmp_path):
    model = write_llama(tmp_path / "weights" / "tiny")
    for folder in ("weights/adapters/near", "far"):
        write_adapter(model, tmp_path / folder, r=4, target_modules=["q_proj"])
    names = "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"
    files = "-keyout", "tls.key", "-out", "tls.crt"
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *names, *files, cwd=tmp_path)
    tls = {name: (tmp_path / name).read_text() for name in ("tls.crt", "tls.key")}
    secrets = {"hub": {"token": "unused"}, "api": {"key": "a-long-and-secret-key"}, "tls": tls}
    sources = {"weights": tmp_path / "weights", "s3://bucket/far": tmp_path / "far"}
    objects = clients.render(every_option)
    [pod] = pods_of(clients, objects, "web-claim")
    container = Container(pod, objects, tmp_path / "root", sources, secrets)
    container.path("/data/numba").symlink_to(compiled)
    [endpoint] = find(objects, "ServiceMonitor")["spec"]["endpoints"]
    credentials = endpoint["authorization"]["credentials"]
    key = secrets[credentials["name"]][credentials["key"]]

    with container.started() as server:
        assert container.passes("readinessProbe") and container.passes("livenessProbe")
        notes = clients.notes(every_option | {"models": {"claim": every_option["models"]["claim"]}})
        assert all(text.startswith(b"Once upon a time") for text in follow(notes, server, KEY=key))
        with tritonclient.grpc.InferenceServerClient(
            server.grpc_address, ssl=True, root_certificates=tmp_path / "tls.crt"
        ) as client:
            inputs = tensors(text_input="Hello", sampling_parameters={"temperature": 0, "ignore_eos": True})
            headers = {"authorization": f"Bearer {key}"}
            texts = {text_of(client.infer(name, inputs, headers=headers)) for name in ("web-claim", "near", "Far_away")}
        assert len(texts) == 3
        url = f"{endpoint['scheme']}://127.0.0.1:{ {'http': server.http_port}[endpoint['port']] }{endpoint['path']}"
        assert httpx.get(url, verify=False).status_code == 401
        scraped = httpx.get(url, headers=headers, verify=False).raise_for_status().text

    samples = [sample for family in text_string_to_metric_families(scraped) for sample in family.samples]
    for query in chart_queries(objects):
        selectors = re.findall(r"(\w+)\{(.*?)\}", query)
        assert [metric for metric, _ in selectors] == re.findall(r"smidgen_\w+", query) != []
        grouped = {label for labels in re.findall(r"by \((.*?)\)", query) for label in labels.split(", ")}
        for metric, matchers in selectors:
            own = [sample.labels for sample in samples if sample.name == metric]
            assert own, f"the server has no {metric}"
            used = grouped | set(re.findall(r"(\w+)=", matchers))
            assert used - {"job", "namespace", "pod"} <= own[0].keys(), query  # Prometheus adds those three
            for outcomes in re.findall(r'outcome=~?"(.*?)"', matchers):
                assert set(outcomes.split("|")) <= {labels["outcome"] for labels in own}


def test_a_bare_storage_uri_serves_a_checkpoint_and_says_why_when_there_is_none(
    clients, tiny_llama, compiled, tmp_path
):
    [pod] = pods_of(clients, example("storage-uri"), "my-model")
    folder = tmp_path / "claim" / "my-model"
    folder.mkdir(parents=True)
    container = Container(pod, [], tmp_path / "root", {"models": folder.parent})
    container.path("/data/numba").symlink_to(compiled)
    (log := tmp_path / "termination-log").touch()
    with pytest.raises(AssertionError, match="exited with 1"), container.started(SMIDGEN_TERMINATION_LOG=log):
        pass
    assert "/mnt/models has neither a model's config.json" in log.read_text()

    shutil.copytree(tiny_llama, folder, dirs_exist_ok=True)
    with container.started() as server:
        assert "".join(streamed_texts(server, "my-model", "Hello", temperature=0, ignore_eos=True))
