"""A call as a whole, on every protocol: its model's name, its upgrade, and its answer's size."""

import contextlib
import http.client
import json
import shutil
import subprocess
from pathlib import Path
from urllib.parse import quote

import openai
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from smidgen.server.repository import read_models
from support.long_context import CONTEXT
from support.server import running_server, wait_for
from support.triton_client import grpc_stream, tensors

NAME = "meta-llama/Llama-3.1-8B-Instruct"
MODEL = f"/v2/models/{NAME}"
TWO_BS = {"max_tokens": 2, "logit_bias": {98: 100}}
SHORT = {"text_input": "a"} | TWO_BS


@pytest.fixture(scope="module")
def server(long_llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("whole")
    shutil.copytree(long_llama, root / "model")
    (root / "model" / "chat_template.jinja").write_text("{% for each in messages %}{{ each.content }}{% endfor %}")
    flags = [root / "model", "--model-name", NAME, "--predictor", "gated:Gated"]
    flags += ["--device", "cpu", "--kv-cache-tokens", CONTEXT + 1024]
    with running_server(*flags, cwd=Path(__file__).parent, env={"GATE_FILE": str(root / "gate")}) as server:
        yield server


@pytest.mark.parametrize("model", [MODEL, f"{MODEL}/versions/1", f"/v2/models/{quote(NAME, safe='')}"])
def test_a_name_with_a_slash_in_a_path(server, model):
    for action in ("", "/ready", "/config"):
        assert server.get(model + action).json()["name"] == NAME
    assert server.post(f"{model}/generate", SHORT).json().items() >= {("model_name", NAME), ("text_output", "abb")}
    assert f'"model_name":"{NAME}"' in server.post(f"{model}/generate_stream", SHORT).text


def test_a_name_with_a_slash_in_real_clients(server, client):
    with tritonclient.http.InferenceServerClient(f"127.0.0.1:{server.http_port}") as over_http:
        for each, module in ((client, tritonclient.grpc), (over_http, tritonclient.http)):
            assert each.is_model_ready(NAME, "1")
            result = each.infer(NAME, tensors(module, text_input="a", sampling_parameters=TWO_BS))
            assert result.as_numpy("text_output")[0] in ("abb", b"abb")
        assert [entry["name"] for entry in over_http.get_model_repository_index()] == [NAME]
    with openai.OpenAI(base_url=server.url("/v1"), api_key="none") as api:
        assert [model.id for model in api.models.list()] == [api.models.retrieve(NAME).id] == [NAME]
        assert api.completions.create(model=NAME, prompt="a", max_tokens=1).model == NAME
    assert server.post(f"/generate?model={NAME}", {"inputs": "a", "parameters": {"max_new_tokens": 1}}).is_success
    assert server.metric("smidgen_model_ready", NAME) == 1


def test_wrong_calls_beside_a_name_with_a_slash(server):
    for response in (server.get("/v2/models/acme/other"), server.post("/v2/models/acme/other/generate", SHORT)):
        assert response.status_code == 404 and "there is no model 'acme/other'" in response.json()["error"]
    assert "no version '2'" in server.get(f"{MODEL}/versions/2").json()["error"]
    assert server.get(f"{MODEL}/generate").status_code == 405
    assert server.post(f"/v1/models/{NAME}:predict", {}).status_code == 501


def test_a_repository_entry_with_a_slash(tmp_path):
    (tmp_path / NAME).mkdir(parents=True)
    (tmp_path / NAME / "config.yaml").write_text("model: a/b")
    assert list(read_models(str(tmp_path), [NAME], {})[0]) == [NAME]


@pytest.mark.parametrize("body", [json.dumps(SHORT), json.dumps(SHORT) + " " * 2**20], ids=["short", "long"])
def test_an_offer_of_h2c_is_declined_and_the_request_served(server, body):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABkAAQAoAAAAAIAAAAA"}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.http_port, timeout=60)) as connection:
        for sent in (body, iter([body.encode()]), body):  # the second is chunked
            connection.request("POST", f"{MODEL}/generate", sent, offer)
            assert json.load(connection.getresponse()).get("text_output") == "abb"
    assert "upgrade" not in server.log.lower()


JAVA_CLIENT = """
import java.net.URI;
import java.net.http.*;

class Post {
    public static void main(String[] args) throws Exception {
        var request = HttpRequest.newBuilder(URI.create(args[0])).POST(HttpRequest.BodyPublishers.ofString(args[1]));
        System.out.print(HttpClient.newHttpClient().send(request.build(), HttpResponse.BodyHandlers.ofString()).body());
    }
}
"""


@pytest.mark.parametrize("program", ["curl", "javac"])
def test_real_clients_that_offer_h2c(server, tmp_path, program):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    (tmp_path / "Post.java").write_text(JAVA_CLIENT)
    url, body = server.url(f"{MODEL}/generate"), json.dumps(SHORT)
    command = ["curl", "--http2", url, "-d", body] if program == "curl" else ["java", "Post.java", url, body]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True, timeout=120).stdout
    assert json.loads(output).get("text_output") == "abb"


def test_all_calls_together_have_a_limit_on_their_prompts_logprobs(server):
    body = {"prompt": "a" * 2000, "n": 48, "prompt_logprobs": 20}
    gates = server.log.count("at the gate")

    def post(**changes):
        return server.post("/v1/completions", body | changes, headers={"x-hook": "max_tokens"})

    with contextlib.ExitStack() as callers:
        for _ in range(4):
            caller = callers.enter_context(
                contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.http_port))
            )
            caller.request("POST", "/v1/completions", json.dumps(body), {"x-hook": "gate"})
        wait_for(lambda: server.log.count("at the gate") == gates + 4 * 48)
        refused = post()
        assert refused.status_code == 429 and "room for 8388608 log-probabilities of prompts" in refused.text
        assert post(prompt_logprobs=None).is_success
    wait_for(lambda: post().status_code != 429)


WIDE = {"n": 128, "max_tokens": 2000}
MESSAGES = [{"role": "user", "content": "a"}]
TGI_WIDE = {"best_of": 128, "do_sample": True}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a" * 2000, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 1}),
        ("/v1/completions", {"prompt": ["a"] + [[1] * 2000] * 127, "prompt_logprobs": 20, "stream": True}),
        ("/v1/chat/completions", WIDE | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 20}),
        ("/invocations", WIDE | {"prompt": "a", "logprobs": 20}),
        (f"{MODEL}/generate", WIDE | {"text_input": "a", "logprobs": 20}),
        (
            f"{MODEL}/generate_stream",
            {"text_input": "a", "n": 128, "logprobs": 20, "max_tokens": None, "min_tokens": 999},
        ),
        ("/generate", {"inputs": "a", "parameters": TGI_WIDE | {"top_n_tokens": 20, "max_new_tokens": 2000}}),
        ("/generate", {"inputs": "a" * 20_000, "parameters": TGI_WIDE | {"decoder_input_details": True}}),
    ],
)
def test_too_many_logprobs_are_refused_before_any_work(server, path, body):
    gates = server.log.count("at the gate")
    response = server.post(path, body, headers={"x-hook": "gate"})
    assert response.status_code in (400, 422) and "one call may have at most 2097152" in response.text
    assert server.log.count("at the gate") == gates


def test_too_many_logprobs_over_grpc(server, client):
    inputs = tensors(text_input="a", sampling_parameters=WIDE | {"logprobs": 20})
    refusal = "INVALID_ARGUMENT.* 5376000 log-probabilities"
    with pytest.raises(InferenceServerException, match=refusal):
        client.infer(NAME, inputs, client_timeout=60)
    with grpc_stream(server) as stream, pytest.raises(InferenceServerException, match=refusal):
        stream.send(NAME, inputs)
        stream.receive()


@pytest.mark.parametrize(
    ("settings", "max_tokens"),
    [
        ({"n": 128, "prompt_logprobs": 0, "logprobs": 1, "max_tokens": 1, "text_input": "a" * 8192}, 1),
        ({"n": 128, "max_tokens": 60_000}, 60_000),
        ({"logprobs": 20, "max_tokens": None}, None),
        ({"n": 128, "logprobs": 20, "max_tokens": None}, 2**21 // (128 * 21)),
    ],
)
def test_ordinary_calls_pass_and_an_open_end_shrinks_to_fit(server, settings, max_tokens):
    body = {"text_input": "a", "exclude_input_in_output": True} | settings
    texts = server.post(f"{MODEL}/generate", body, headers={"x-hook": "max_tokens"}).json()["text_output"]
    assert texts in (str(max_tokens), [str(max_tokens)] * 128)


def test_an_echo_of_what_truncation_dropped_is_bounded(server):
    text = "a " * 2**19
    tgi = TGI_WIDE | {"truncate": 1, "details": True, "max_new_tokens": 1}
    for response in (
        server.post(f"{MODEL}/generate", {"text_input": text, "n": 128, "truncate_prompt_tokens": 1}),
        server.post("/", {"inputs": text, "parameters": tgi}),
    ):
        assert "a call may repeat at most 67108864" in response.text[:1000]


@pytest.mark.parametrize(("hook", "length"), [("", 1501), ("before", 1502), ("after", 1503)])
def test_a_prompt_is_tokenized_once_for_all_its_answers(server, hook, length):
    """The two hooks add a character."""
    body = {"prompt": "a" * (length - bool(hook)), "n": 128, "max_tokens": 1, "seed": 1}
    response = server.post("/v1/completions", body, headers={"x-hook": hook}).json()
    assert len(response["choices"]) == 128 and response["usage"]["prompt_tokens"] == length
    assert server.log.count(f"tokenizing {length} characters") == 1
