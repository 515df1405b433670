"""The mapper and the writer of the Responses API."""

import pytest

from smidgen import InvalidRequest, SamplingParams
from smidgen.server.protocols.openai.responses.body import ResponsesBody
from smidgen.server.protocols.openai.responses.mapper import chat_request
from smidgen.server.protocols.openai.responses.writer import ResponseWriter
from smidgen.server.transport.http_endpoint import parse_body
from support.api_events import PIECES, RESPONSE_EVENT, answer

CLOCK = {"type": "namespace", "name": "clock", "description": "Time.", "tools": [{"type": "function", "name": "now"}]}
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": True}
FORM = {"type": "json_schema", "name": "city", "schema": {"type": "object"}, "strict": True}
ALLOWED = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]}


def body(**fields):
    return parse_body(ResponsesBody, {"input": "Hi"} | fields)


def writer(**fields):
    return ResponseWriter(body(tools=[WEATHER, CLOCK], **fields), SamplingParams(), response_id="resp_1", model="m")


def checked(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return [RESPONSE_EVENT.validate_python(event, strict=True) for event in events]


def parts(*texts, kind="text"):
    return [{"type": kind, "text": text} for text in texts]


def test_items_become_the_messages_of_a_chat():
    items = [
        {"role": "developer", "content": "Use tools."},
        {"type": "message", "role": "user", "content": parts("Time?", kind="input_text")},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": parts("Hm.", kind="reasoning_text")},
        {"role": "assistant", "status": "completed", "content": parts("Wait.", kind="output_text")},
        {"type": "function_call", "call_id": "a", "name": "now", "namespace": "clock", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "noon"},
        {"type": "reasoning", "summary": parts("So.", kind="summary_text"), "content": None},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": "Why?"},
    ]
    call = {"id": "a", "type": "function", "function": {"name": "clock.now", "arguments": "{}"}}
    assert chat_request(body(instructions="Be brief.", input=items)).messages == [
        {"role": "system", "content": "Be brief.\n\nUse tools."},
        {"role": "user", "content": "Time?"},
        {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "noon", "tool_call_id": "a"},
        {"role": "assistant", "content": "No.", "reasoning": "So."},
        {"role": "user", "content": "Be kind.\n\nWhy?"},
    ]


def test_settings_and_tools_are_passed_on():
    fields = {"max_output_tokens": 7, "temperature": 0, "seed": 1, "top_p": None, "text": {"format": FORM}}
    fields |= {"reasoning": {"effort": "low", "summary": "auto"}, "thinking_token_budget": 5}
    fields |= {"store": True, "include": ["reasoning.encrypted_content"], "background": False, "gateway_tag": 1}
    chat = chat_request(body(tools=[WEATHER, CLOCK], tool_choice=ALLOWED, parallel_tool_calls=False, **fields))
    form = {"json": {"type": "object"}, "strict": True}
    assert chat.settings == {"max_tokens": 7, "temperature": 0, "seed": 1, "structured_outputs": form}
    assert (chat.reasoning_effort, chat.thinking_budget, chat.parallel_tool_calls) == ("low", 5, False)
    assert [tool["function"] for tool in chat.tools] == [
        {"name": "weather", "description": None, "parameters": {"type": "object"}, "strict": True},
        {"name": "clock.now", "description": "Time.", "parameters": None, "strict": False},
    ]
    named = {"type": "function", "function": {"name": "weather"}}
    assert chat.tool_choice == {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported: .* stores no conversation"),
        ({"conversation": {"id": "conv_1"}}, "conversation is not supported: .* stores no conversation"),
        ({"background": True}, "background is not supported"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input.0: .*'item_reference'.* stores no conversation"),
        ({"tools": [WEATHER, {"type": "web_search"}]}, "tools.1: .*'web_search'.* no hosted tools"),
        ({"tools": [CLOCK | {"tools": [{"type": "custom"}]}]}, "tools.0.*tools.0: .*'custom'.* only functions"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice: .*'file_search'.* no hosted tools"),
        ({"tool_choice": "always"}, "tool_choice.*'none', 'auto' or 'required'"),
        ({"input": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "content.0: .*'input_audio'.* no audio"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "call_id: field required"),
        ({"input": [{"type": ["message"]}]}, "input.0: .* not supported"),
        ({"input": ["Hi"]}, "input.0: must be a JSON object"),
        ({"input": []}, "input must have at least one message"),
        ({"input": None}, "input: field required"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema must be given"),
        ({"reasoning": {"efort": "low"}}, "did you mean 'effort'"),
        ({"max_output_token": 1}, "did you mean 'max_output_tokens'"),
        ({"response_format": {"type": "json_object"}}, "response_format is not supported"),
        ({"repeat_penalty": 1.1}, "repeat_penalty is not supported"),
        ({"truncation": "auto"}, 'truncation other than "disabled" is not supported'),
        ({"include": ["message.output_text.logprobs"]}, "log-probabilities are not supported"),
    ],
)
def test_a_refusal_names_its_cause(fields, words):
    with pytest.raises(InvalidRequest, match=words):
        chat_request(body(**fields))


@pytest.mark.parametrize("choice", ["required", ALLOWED, {"type": "function", "name": "weather"}])
def test_the_events_are_valid_and_add_up_to_the_response(choice):
    each = writer(tool_choice=choice, text={"format": FORM})
    events = checked([event for piece in answer(*PIECES, reason="tool_calls") for event in each.write([piece])])
    response = events[-1].response
    assert (events[0].response.output, response.status) == ([], "completed")
    assert response.output == [event.item for event in events if event.type == "response.output_item.done"]
    assert [item.type for item in response.output] == [
        *("reasoning", "message", "function_call", "function_call", "reasoning", "message")
    ]
    texts = [item.arguments if item.type == "function_call" else item.content[0].text for item in response.output]
    assert texts == ["Hmm.", "Let me look.", '{"city": "Köln"}', "{}", "Again.", "Done."]
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "item_id", None) == item.id]
        assert {event.output_index for event in own} == {index}
        assert "".join(getattr(event, "delta", "") for event in own) == texts[index]
    calls = [(call.call_id, call.namespace, call.name) for call in response.output[2:4]]
    assert calls == [("call_a", None, "weather"), ("call_b", "clock", "now")]
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (40, 9, 49)
    assert (usage.input_tokens_details.cached_tokens, usage.output_tokens_details.reasoning_tokens) == (32, 4)


def test_an_answer_that_is_cut_off_is_incomplete():
    last = checked(writer().write(answer(*PIECES[:6], reason="length")))[-1]
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert [item.status for item in last.response.output] == ["completed", "completed", "incomplete"]
