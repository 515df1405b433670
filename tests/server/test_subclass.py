"""The hooks of hooks.Hooked, through each way to ask."""

import json
import re

import httpx
import pytest
from tritonclient.utils import InferenceServerException

from support.long_context import ENDLESS
from support.triton_client import grpc_stream, tensors, text_of

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
WAYS = ["grpc", "grpc stream", "infer", "generate", "generate_stream"]


class Refused(Exception):
    pass


@pytest.fixture(params=WAYS)
def way(request):
    return request.param


@pytest.fixture
def ask(server, client, way):
    """Gives the answer's text and the prompt's length, or raises Refused."""

    def over_grpc(inputs, headers):
        try:
            if way == "grpc":
                results = [client.infer("tiny", tensors(**inputs), headers=headers)]
            else:
                with grpc_stream(server, headers) as stream:
                    stream.send("tiny", tensors(**inputs, stream=True))
                    results = [result for result in stream.until_final() if result.get_response().outputs]
        except InferenceServerException as error:
            raise Refused(str(error)) from None
        return "".join(map(text_of, results)), results[0].as_numpy("num_input_tokens")[0]

    def over_rest(inputs, headers):
        if way == "infer":
            datatype = {str: "BYTES", bool: "BOOL"}
            listed = [{"name": k, "datatype": datatype[type(v)], "shape": [1], "data": [v]} for k, v in inputs.items()]
            inputs = {"inputs": listed}
        response = server.post(f"/v2/models/tiny/{way}", inputs, headers=headers)
        events = [json.loads(event.removeprefix("data: ")) for event in response.text.strip().split("\n\n")]
        if "error" in events[-1]:
            raise Refused(f"{httpx.codes(response.status_code).name}: {events[-1]['error']}")
        if way == "infer":
            events = [{output["name"]: output["data"][0] for output in events[0]["outputs"]}]
        return "".join(event["text_output"] for event in events), events[0]["num_input_tokens"]

    def ask(prompt, hook="", sampling=GREEDY):
        inputs = {"text_input": prompt, "sampling_parameters": json.dumps(sampling)}
        inputs |= {"exclude_input_in_output": True, "return_num_input_tokens": True}
        return (over_grpc if "grpc" in way else over_rest)(inputs, {"x-hook": hook})

    return ask


@pytest.mark.parametrize("hook", ["before", "after", "replace", "ids"])
def test_preprocess_changes_the_prompt(ask, hook):
    assert ask("hello", hook) == ask("hello!") != ask("hello")


def test_preprocess_and_postprocess_change_the_answer(ask, way):
    text, _ = ask("hello", "shout")
    assert re.fullmatch("(<Q+>)+" if "stream" in way else "<Q+>", text) and text.count("Q") == 8


def test_predict_can_be_replaced(ask):
    assert ask("hello", "canned") == ("canned", 0)


def test_failures_in_hooks(ask, server, wait_until_running):
    with pytest.raises(Refused, match=r"(INVALID_ARGUMENT|BAD_REQUEST).*not that prompt"):
        ask("a", "refuse")
    with pytest.raises(Refused, match=r"INTERNAL.*preprocess must give a smidgen\.Request"):
        ask("a", "forget")
    with pytest.raises(Refused, match=r"INTERNAL.*internal error \(KeyError\)") as caught:
        ask("a secret", "crash")
    assert "a secret" not in str(caught.value) + server.log
    assert "raise KeyError(request.prompt)\nKeyError\n" in server.log
    with pytest.raises(Refused, match="broke midway"):
        ask("a", "break", ENDLESS)
    wait_until_running(0)
