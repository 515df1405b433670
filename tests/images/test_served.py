"""Images through each API of a real server, with the real SDKs."""

import base64
import json

import anthropic
import numpy as np
import openai
import pytest
import tritonclient.grpc
import tritonclient.http

from smidgen import Engine
from smidgen.commands.main import main
from support.image_core import assert_logprobs
from support.images import photo, saved
from support.server import running_server
from support.worker_thread import run_workers_in_threads

pytestmark = pytest.mark.slow

PHOTOS = [photo(70, 41), photo(30, 90, 1)]
DATA = [base64.b64encode(saved(each)).decode() for each in PHOTOS]
URLS = [f"data:image/png;base64,{data}" for data in DATA]
PLACEHOLDER = "<open><image><close>"
PROMPT = f"<s>user:\n{PLACEHOLDER}Which of these?{PLACEHOLDER}</s>\n<s>assistant:"
SETTINGS = {"max_batch_size": 4, "kv_cache_tokens": 2048, "disable_kernels": "all", "device": "cpu"}


@pytest.fixture(scope="module")
def server(tiny):
    flags = [f"--{key}={value}" for key, value in SETTINGS.items()]
    with running_server(tiny("qwen3.5").folder, "--model-name=tiny", *flags) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=server.url("/v1"), api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def expected(tiny):
    """The prompt's ids, and transformers' greedy answer as ids and as text."""
    model = tiny("qwen3.5")
    answer = []
    for _ in range(4):
        ids, logprobs = model.logprobs(PROMPT, PHOTOS, [*answer, 0])
        answer.append(int(logprobs[-1].argmax()))
    return ids, answer, model.tokenizer.decode(answer)


def asking(image_parts, text_type="text"):
    first, second = image_parts
    return [{"role": "user", "content": [first, {"type": text_type, "text": "Which of these?"}, second]}]


CHAT = asking({"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in URLS)


def test_chat_completions(server, client, expected, tiny):
    ids, answer, text = expected
    reply = client.chat.completions.create(model="tiny", messages=CHAT, max_tokens=4, temperature=0, n=2, logprobs=True)
    assert [choice.message.content for choice in reply.choices] == [text] * 2
    _, whole = tiny("qwen3.5").logprobs(PROMPT, PHOTOS, answer)
    chosen = zip(answer, reply.choices[1].logprobs.content, strict=True)
    assert_logprobs([{token: each.logprob} for token, each in chosen], whole)
    assert reply.usage.prompt_tokens == len(ids)
    assert server.post("/tokenize", {"messages": CHAT}).json()["tokens"] == ids


def test_responses(client, expected):
    given = asking(({"type": "input_image", "image_url": url, "detail": "auto"} for url in URLS), "input_text")
    reply = client.responses.create(model="tiny", input=given, max_output_tokens=4, temperature=0)
    assert (reply.output_text, reply.usage.input_tokens) == (expected[2], len(expected[0]))


def test_messages(server, expected):
    messages = anthropic.Anthropic(base_url=server.url(""), api_key="none").messages
    given = asking({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": d}} for d in DATA)
    with messages.stream(model="tiny", messages=given, max_tokens=4, extra_body={"temperature": 0}) as stream:
        assert stream.get_final_text() == expected[2]
    assert messages.count_tokens(model="tiny", messages=given).input_tokens == len(expected[0])


def test_tritons_image_tensor(server, expected):
    settings = {"max_tokens": 4, "temperature": 0}
    addresses = {tritonclient.grpc: server.grpc_address, tritonclient.http: f"127.0.0.1:{server.http_port}"}
    for (library, address), images in zip(addresses.items(), [DATA, [*map(saved, PHOTOS)]], strict=True):
        inputs = []
        for name, items in {"text_input": [PROMPT], "image": images}.items():
            inputs.append(library.InferInput(name, [len(items)], "BYTES"))
            inputs[-1].set_data_from_numpy(np.array(items, object))
        outputs = [library.InferRequestedOutput("output_ids")]
        with library.InferenceServerClient(address) as triton:
            result = triton.infer("tiny", inputs, outputs=outputs, parameters=settings)
        assert result.as_numpy("output_ids").tolist() == expected[1]
    body = {"text_input": PROMPT, "image": DATA, "parameters": settings}
    assert server.post("/v2/models/tiny/generate", body).json()["text_output"] == PROMPT + expected[2]


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "image_url", "image_url": {"url": URLS[0][:400]}}, "image 1 of 1: it is damaged"),
        ({"type": "image_url", "image_url": {}}, "image_url.url must be a string"),
        ({"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}, "'input_audio'.* no audio, video"),
        ({"type": "video_url", "video_url": {"url": "data:,"}}, "'video_url'.* no audio, video"),
    ],
)
def test_bad_input_is_a_400_even_for_a_stream_and_disturbs_no_other(client, expected, part, cause):
    create = client.chat.completions.create
    other = create(model="tiny", messages=CHAT, max_tokens=4, temperature=0, stream=True)
    with pytest.raises(openai.BadRequestError, match=cause):
        create(model="tiny", messages=[{"role": "user", "content": [part]}], stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in other) == expected[2]


def test_a_placeholder_that_a_user_types_is_text(client):
    content = [*CHAT[0]["content"], {"type": "text", "text": "<image>"}]
    counts = [
        client.chat.completions.create(model="tiny", messages=messages, max_tokens=1).usage.prompt_tokens
        for messages in (CHAT, [{"role": "user", "content": content}])
    ]
    assert counts[1] - counts[0] == len("<image>")


def test_the_benchmark_of_a_running_server(server, capsys):
    assert main(["bench", "--url", server.url(""), "--image", "48", "--runs", "1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["model"], report["images"]) == ("tiny", 5) and report["prompt_tokens"] > 6 * 6
    assert report["new_image_ms"] > 0 and report["same_image_ms"] > 0


def test_the_python_api(tiny, expected, monkeypatch):
    run_workers_in_threads(monkeypatch)
    ids, answer, _ = expected
    with Engine(tiny("qwen3.5").folder, **SETTINGS) as engine:
        for prompt in (PROMPT, engine.tokenizer.encode(PROMPT), ids):
            assert engine.generate(prompt, images=PHOTOS, max_tokens=4, temperature=0).token_ids == answer
