"""Tool calls through the real openai client. The weights are random, so only the grammar gives the form."""

import json

import huggingface_hub
import jsonschema
import openai
import pytest
import text_generation
import tritonclient.grpc

from support.models import write_llama
from support.server import running_server
from support.tool_forms import SCHEMAS, TOOLS, WRITINGS
from support.triton_client import tensors

MODEL = "mistral"  # of the forms, its mark is the hardest to read: a special token, which the text leaves out
BOS, EOS, FIRST_MARK = 254, 255, 256
CHAT = [{"role": "user", "content": "Hi"}]
WEATHER = {"type": "function", "function": {"name": "weather"}}


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = tmp_path_factory.mktemp(MODEL)
    write_llama(folder, vocab_size=264, max_position_embeddings=2048, num_hidden_layers=1)
    WRITINGS[MODEL].write_tokenizer(folder)
    flags = "--model_name", MODEL, "--dtype", "float32", "--kv-cache-tokens", 8192
    with running_server("--model", folder, "--device", "cpu", *flags) as server:
        yield server


@pytest.fixture(scope="module")
def chats(live):
    with openai.OpenAI(base_url=live.url("/v1"), api_key="none", max_retries=0) as client:
        yield client.chat.completions


def said(choice):
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
    return choice.message.content or "", calls, choice.finish_reason


def whole_and_streamed(chats, **settings):
    """What each choice says, which must be the same both ways."""
    settings = {"model": MODEL, "messages": CHAT, "tools": TOOLS, "seed": 1, "logit_bias": {EOS: 3}} | settings
    whole = [said(choice) for choice in chats.create(**settings).choices]
    with chats.stream(**settings) as stream:
        assert [said(choice) for choice in stream.until_done().current_completion_snapshot.choices] == whole
    return whole


def assert_valid_calls(content, calls, finish_reason):
    assert (content, finish_reason) == ("", "tool_calls") and calls
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])


def test_required_and_named_calls(chats):
    answers = whole_and_streamed(chats, tool_choice="required", n=4)
    named = whole_and_streamed(chats, tool_choice=WEATHER)
    for answer in answers + named:
        assert_valid_calls(*answer)
    assert len({name for _, calls, _ in answers for name, _ in calls}) > 1
    assert [name for name, _ in named[0][1]] == ["weather"]


def test_a_model_that_is_eager_to_call(chats):
    eager = {"logit_bias": {FIRST_MARK: 100, ord(","): 50, ord("n"): 50}, "max_tokens": 120}
    strict = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
    [(_, calls, finish_reason)] = whole_and_streamed(chats, tool_choice="required", **eager)
    assert len(calls) > 1 and finish_reason == "length"
    [single] = whole_and_streamed(chats, tools=strict, parallel_tool_calls=False, **eager)
    assert_valid_calls(*single)
    assert len(single[1]) == 1
    assert whole_and_streamed(chats, **eager | {"max_tokens": 2}) == [("[TOOL_CALLS]" * 2, [], "length")]
    [(content, calls, _)] = whole_and_streamed(chats, tool_choice="none", **eager | {"max_tokens": 4})
    assert len(content) == 4 and not calls


def test_a_call_and_its_result_go_back_to_the_model(chats):
    message = chats.create(model=MODEL, messages=CHAT, tools=TOOLS, tool_choice=WEATHER).choices[0].message
    [call] = message.tool_calls
    messages = [*CHAT, message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    wish = {"model": MODEL, "tools": TOOLS, "max_tokens": 1, "extra_body": {"return_token_ids": True}}
    prompt = bytes(token for token in chats.create(messages=messages, **wish).prompt_token_ids if token < 253).decode()
    assert json.dumps(json.loads(call.function.arguments), ensure_ascii=False) in prompt and f"rain{call.id}" in prompt


def test_what_cannot_be_enforced_is_a_bad_request(chats):
    function = {"name": "f", "strict": True, "parameters": {"properties": {"a": {"uniqueItems": True}}}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        chats.create(model=MODEL, messages=CHAT, tools=[{"type": "function", "function": function}])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the TGI client's own use of pydantic
def test_the_same_chat_through_every_api_has_exactly_one_bos(live, chats):
    """The template writes one, and the tokenizer adds one."""
    text = "<s>user\nHi</s>assistant\n"
    expected = [BOS, *b"user\nHi", EOS, *b"assistant\n"]
    wish = {"model": MODEL, "max_tokens": 1}
    assert chats.create(messages=CHAT, extra_body={"return_token_ids": True}, **wish).prompt_token_ids == expected
    tokens = live.post("/chat_tokenize", wish | {"messages": CHAT}).json()["tokenize_response"]
    assert [token["id"] for token in tokens] == expected
    hub = huggingface_hub.InferenceClient(base_url=live.url(""))
    counts = [hub.chat_completion(CHAT, **wish).usage.prompt_tokens]
    counts.append(live.post("/invocations", wish | {"messages": CHAT}).json()["usage"]["prompt_tokens"])
    for prompt in (text, text.removeprefix("<s>")):  # as a client renders it, with the BOS and without
        tgi = text_generation.Client(live.url(""), timeout=60)
        prefill = tgi.generate(prompt, max_new_tokens=1, decoder_input_details=True).details.prefill
        assert [token.id for token in prefill] == expected
        counts.append(live.post("/v1/completions", wish | {"prompt": prompt}).json()["usage"]["prompt_tokens"])
        inputs = {"text_input": prompt, "return_num_input_tokens": True, "sampling_parameters": {"max_tokens": 1}}
        counts.append(live.post(f"/v2/models/{MODEL}/generate", inputs).json()["num_input_tokens"])
        with tritonclient.grpc.InferenceServerClient(live.grpc_address) as client:
            counts.append(client.infer(MODEL, tensors(**inputs)).as_numpy("num_input_tokens")[0])
    assert counts == [len(expected)] * 8
