"""A server started from a repository for Triton's vLLM backend, called with Triton's clients."""

import json

import numpy as np
import pytest
import torch
import tritonclient.grpc
import tritonclient.http
from transformers import AutoModelForCausalLM
from tritonclient.utils import InferenceServerException

from support.adapters import write_adapter
from support.server import running_server
from support.triton_client import grpc_stream, tensors, text_of

PROMPT = [72, 105, 33]
GREEDY = {"temperature": "0", "max_tokens": "8", "ignore_eos": True}


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("triton")


@pytest.fixture(scope="module")
def references(tiny_llama, workspace):
    """By the name that each is served under."""
    base = AutoModelForCausalLM.from_pretrained(tiny_llama)
    return {"chat": base, "sql": write_adapter(base, workspace / "loras/sql", r=4, lora_alpha=32)}


@pytest.fixture(scope="module")
def server(tiny_llama, workspace, references):
    arguments = {
        "model": "./weights",
        "resolve_model_relative_to_config_file": True,
        "dtype": "float",
        "max_model_len": 128,
        "num_gpu_blocks_override": 64,
        "enforce_eager": "true",
        "enable_lora": "true",
        "max_lora_rank": 8,
    }
    for name, text in {
        "chat/config.pbtxt": 'backend: "vllm"\ninstance_group [ { count: 1 kind: KIND_MODEL } ]',
        "chat/1/model.json": '{"model": "./absent"}',
        "chat/3/model.json": json.dumps(arguments),
        "chat/3/multi_lora.json": '{"sql": "./loras/sql"}',
        "ranker/config.pbtxt": 'platform: "onnxruntime_onnx"',
    }.items():
        (workspace / "models" / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / "models" / name).write_text(text)
    (workspace / "models/chat/3/weights").symlink_to(tiny_llama)
    with running_server("--model-repository", "models", "--device", "cpu", cwd=workspace) as server:
        yield server


class Client:
    """Either of Triton's, with its defaults, which over HTTP are binary tensors."""

    def __init__(self, module, real):
        self.module, self.real = module, real
        self.as_json = {"as_json": True} if module is tritonclient.grpc else {}

    def infer(self, model="chat", version="", outputs=(), parameters=None, **values):
        inputs = tensors(self.module, **values)
        if self.module is tritonclient.http:
            for tensor in inputs:
                dtype = tritonclient.utils.triton_to_np_dtype(tensor.datatype())
                tensor.set_data_from_numpy(np.array(tensor._data, dtype))
        wanted = [self.module.InferRequestedOutput(name) for name in outputs]
        return self.real.infer(model, inputs, version, wanted or None, parameters=parameters)


@pytest.fixture(params=[tritonclient.grpc, tritonclient.http], ids=["grpc", "http"])
def client(request, server):
    port = server.grpc_port if request.param is tritonclient.grpc else server.http_port
    with request.param.InferenceServerClient(f"127.0.0.1:{port}") as real:
        yield Client(request.param, real)


def test_the_model_and_its_adapter_answer_as_in_transformers(client, references):
    expected = {
        name: model.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=8, eos_token_id=None)[0, 3:]
        for name, model in references.items()
    }
    assert expected["chat"].tolist() != expected["sql"].tolist()
    for model, version, lora_name in [("chat", "", None), ("chat", "3", "sql"), ("sql", "3", None)]:
        sampling = GREEDY | {"lora_name": lora_name}
        result = client.infer(model, version, ["output_ids"], input_ids=PROMPT, sampling_parameters=sampling)
        assert result.as_numpy("output_ids").tolist() == expected[lora_name or model].tolist()
        assert result.get_response(**client.as_json)["model_version"] == "3"


def test_only_the_served_version_answers(server, client):
    assert client.real.is_model_ready("chat", "3")
    assert client.real.get_model_metadata("chat", "3", **client.as_json)["versions"] == ["3"]
    for call in (client.real.get_model_metadata, client.real.get_model_config, client.infer):
        with pytest.raises(InferenceServerException, match="chat has no version '1'; its only one is 3"):
            call("chat", "1")


def test_streams_carry_the_version(server):
    with grpc_stream(server) as stream:
        stream.send("chat", tensors(text_input="a", stream=True, sampling_parameters=GREEDY), model_version="3")
        assert {result.get_response().model_version for result in stream.until_final()} == {"3"}
    events = server.post("/v2/models/chat/versions/3/generate_stream", {"text_input": "a"}).text.split("\n\n")[:-1]
    assert {json.loads(event.removeprefix("data: "))["model_version"] for event in events} == {"3"}


def test_model_config(client):
    config = client.real.get_model_config("chat", **client.as_json)
    config = config.get("config", config)
    metadata = client.real.get_model_metadata("chat", **client.as_json)
    assert (config["name"], config.get("max_batch_size", 0)) == ("chat", 0)
    assert config["model_transaction_policy"] == {"decoupled": True}
    assert list(map(int, config["version_policy"]["specific"]["versions"])) == [3]
    for side in ("input", "output"):  # perf_analyzer looks each one up in the metadata
        assert [(t["name"], t["dims"]) for t in config[side]] == [(t["name"], t["shape"]) for t in metadata[f"{side}s"]]
    assert config["input"][0]["data_type"] == "TYPE_STRING" and all(tensor["optional"] for tensor in config["input"])
    extensions = client.real.get_server_metadata(**client.as_json)["extensions"]
    assert {"model_configuration", "model_repository", "binary_tensor_data"} <= set(extensions)
    assert "statistics" not in extensions  # or perf_analyzer would ask for them


def test_the_index_and_a_model_of_another_backend(server, client):
    index = client.real.get_model_repository_index(**client.as_json)
    chat, ranker, sql = index["models"] if client.as_json else index
    assert [(each["name"], each["version"], each["state"]) for each in (chat, sql)] == [
        ("chat", "3", "READY"),
        ("sql", "3", "READY"),
    ]
    assert ranker["state"] == "UNAVAILABLE" and "Triton's 'onnxruntime_onnx' backend" in ranker["reason"]
    with pytest.raises(InferenceServerException, match="onnxruntime_onnx"):
        client.infer("ranker", text_input="a")
    assert [each["name"] for each in server.post("/v2/repository/index", {"ready": True}).json()] == ["chat", "sql"]


def test_each_output_is_binary_or_json_as_asked(server):
    text = tritonclient.http.InferInput("text_input", [1], "BYTES").set_data_from_numpy(np.array(["é"], object))
    forms = {"text_output": True, "output_ids": False, "output_logprobs": True, "num_input_tokens": True}
    outputs = [tritonclient.http.InferRequestedOutput(name, binary_data=form) for name, form in forms.items()]
    settings = {"max_tokens": 2, "logit_bias": '{"98": 100}'}
    with tritonclient.http.InferenceServerClient(f"127.0.0.1:{server.http_port}") as client:
        result = client.infer("chat", [text], outputs=outputs, parameters=settings)
    assert {name: "data" not in result.get_output(name) for name in forms} == forms
    plain = server.post("/v2/models/chat/generate", {"text_input": "é", "outputs": list(forms)} | settings).json()
    assert text_of(result) == plain["text_output"] == "ébb"
    assert result.as_numpy("output_ids").tolist() == [98, 98] and result.as_numpy("num_input_tokens").tolist() == [2]
    assert result.as_numpy("output_logprobs").tolist() == pytest.approx(plain["output_logprobs"], abs=1e-4)


@pytest.mark.parametrize("name", ["structured_outputs", "guided_decoding"])
def test_structured_output_as_json_text_inside_the_settings(client, name):
    """Triton's backend takes it so, in the tensor or as a parameter."""
    choice = {name: json.dumps({"choice": ["Positive", "Negative"]})}
    result = client.infer(text_input="a", sampling_parameters=choice, exclude_input_in_output=True)
    assert text_of(result) in ("Positive", "Negative")
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    form = {name: json.dumps({"json": schema | {"additionalProperties": False}}), "max_tokens": 30}
    result = client.infer(text_input="a", parameters=form, exclude_input_in_output=True)
    assert json.loads(text_of(result)) in ({"ok": True}, {"ok": False})


def test_truncation_and_alternatives_for_the_prompt(client):
    result = client.infer(outputs=["num_input_tokens"], text_input="abcdef", parameters={"truncate_prompt_tokens": 2})
    assert result.as_numpy("num_input_tokens").tolist() == [2]
    with pytest.raises(InferenceServerException, match="prompt_logprobs above 0 is not supported"):
        client.infer(text_input="a", sampling_parameters={"prompt_logprobs": "2"})


def answers(client, **sampling):
    """Each answer's text and cumulative logprob."""
    outputs = ["text_output", "cumulative_logprob", "num_input_tokens"]
    result = client.infer(outputs=outputs, text_input="Hi", sampling_parameters={"max_tokens": 6} | sampling)
    assert result.as_numpy("num_input_tokens").tolist() == [2]
    return result.as_numpy("text_output").tolist(), result.as_numpy("cumulative_logprob").tolist()


def test_n_and_best_of(client):
    alone = [answers(client, seed=seed) for seed in (7, 8, 9)]
    texts, sums = answers(client, seed=7, n="3")
    assert texts == [text for [text], _ in alone] and len(set(texts)) == 3
    assert sums == pytest.approx([total for _, [total] in alone], abs=1e-3)
    ranked = [texts[index] for index in np.argsort(sums)[::-1]]
    assert answers(client, seed=7, n=2, best_of=3)[0] == ranked[:2]
    only_text = client.infer(text_input="Hi", sampling_parameters={"max_tokens": 6, "seed": 7, "best_of": 3})
    assert only_text.as_numpy("text_output").tolist() == ranked[:1]


def test_each_response_of_a_stream_has_an_element_for_each_answer(server):
    body = {"text_input": "Hi", "n": 3, "seed": 7, "max_tokens": 20, "exclude_input_in_output": False}
    body |= {f"return_{name}": True for name in ("finish_reason", "cumulative_logprob", "num_output_tokens")}
    whole = server.post("/v2/models/chat/generate", body).json()
    with grpc_stream(server) as stream:
        stream.send("chat", tensors(stream=True), parameters=body)
        results = stream.until_final()
    texts = np.stack([result.as_numpy("text_output") for result in results]).sum(0)
    assert [text.decode() for text in texts] == whole["text_output"]
    assert sum(result.as_numpy("num_output_tokens") for result in results).tolist() == whole["num_output_tokens"]
    assert [reason.decode() for reason in results[-1].as_numpy("finish_reason")] == whole["finish_reason"]
    assert results[-1].as_numpy("cumulative_logprob").tolist() == pytest.approx(whole["cumulative_logprob"], abs=1e-3)
