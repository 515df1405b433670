"""The mapper and the writer of the Messages API."""

import json

import pytest
from anthropic.types import Message

from smidgen import InvalidRequest
from smidgen.server.protocols.anthropic.body import MessagesBody
from smidgen.server.protocols.anthropic.mapper import chat_request
from smidgen.server.protocols.anthropic.writer import MessageWriter
from smidgen.server.transport.http_endpoint import parse_body
from support.api_events import MESSAGE_EVENT, PIECES, answer

HI = {"role": "user", "content": "Hi"}
BILLING = "x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;"
CALL = {"type": "tool_use", "id": "a", "name": "now", "input": {"zone": "CET"}}


def mapped(**fields):
    return chat_request(parse_body(MessagesBody, {"messages": [HI], "max_tokens": 9} | fields))


def writer(max_tokens=9):
    return MessageWriter(message_id="msg_1", model="m", max_tokens=max_tokens)


def texts(*each):
    return [{"type": "text", "text": text} for text in each]


def test_blocks_become_the_messages_of_a_chat():
    thoughts = [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, {"type": "redacted_thinking", "data": "d"}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": texts("no clock"), "is_error": True}
    messages = [
        HI,
        {"role": "assistant", "content": [*thoughts, *texts("Wait."), CALL]},
        {"role": "user", "content": [result | {"cache_control": {"type": "ephemeral"}}, *texts("Go on.")]},
        {"role": "system", "content": "Mind the date."},
    ]
    call = {"id": "a", "type": "function", "function": {"name": "now", "arguments": {"zone": "CET"}}}
    chat = mapped(system=texts(BILLING, "Be brief."), messages=messages)
    assert not chat.continue_final_message
    assert chat.messages == [
        {"role": "system", "content": "Be brief."},
        HI,
        {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "Error: no clock", "tool_call_id": "a"},
        {"role": "user", "content": "Go on.\n\nMind the date."},
    ]


def test_only_the_billing_headers_own_line_is_left_out():
    assert mapped(system=f"{BILLING}\nBe brief.").messages == [{"role": "system", "content": "Be brief."}, HI]
    assert mapped(system=BILLING).messages == [HI]


def test_a_last_message_of_the_assistant_is_continued():
    assert mapped(messages=[HI, {"role": "assistant", "content": "Well,"}]).continue_final_message
    empty = mapped(messages=[HI, {"role": "assistant", "content": ""}])
    assert empty.messages == [HI] and not empty.continue_final_message


def test_settings_and_tools_are_passed_on():
    chat = mapped(
        temperature=0,
        top_k=3,
        stop_sequences=["END"],
        tools=[{"name": "now", "input_schema": {"type": "object"}, "input_examples": [{"zone": "CET"}]}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        thinking={"type": "enabled", "budget_tokens": 5},
        output_config={"effort": "high", "format": {"type": "json_schema", "schema": {"type": "object"}}},
        metadata={"user_id": "u"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    form = {"json": {"type": "object"}, "strict": True}
    assert chat.settings == {"max_tokens": 9, "temperature": 0, "top_k": 3, "stop": ["END"], "structured_outputs": form}
    assert (chat.tool_choice, chat.parallel_tool_calls) == ("required", False)
    assert chat.tools[0]["function"]["description"] == 'Example inputs: [{"zone":"CET"}]'
    assert (chat.thinking, chat.thinking_budget, chat.reasoning_effort) == (True, 5, "high")
    off = mapped(thinking={"type": "disabled"}, output_config={"effort": "high"})
    assert (off.thinking, off.reasoning_effort, mapped().thinking) == (False, None, None)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens: field required"),
        ({"messages": []}, "messages: .* at least 1"),
        ({"messages": [{"role": "user", "content": []}]}, "messages must have some content"),
        (
            {"messages": [{"role": "user", "content": [{"type": "document"}]}]},
            "messages.0.content.0: .*'document'.* only text and images",
        ),
        ({"messages": [{"role": "user", "content": [CALL]}]}, "messages.0: the role user cannot have a tool_use block"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0: .* no hosted tools"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name must be given"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "does not edit a conversation"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
        ({"stop_sequence": ["a"]}, "did you mean 'stop_sequences'"),
    ],
)
def test_a_refusal_names_its_cause(fields, words):
    with pytest.raises(InvalidRequest, match=words):
        mapped(**fields)


def test_the_events_are_valid_and_add_up_to_the_whole_message():
    pieces = answer(*PIECES, reason="tool_calls")
    whole = Message.model_validate(writer().whole(pieces), strict=True)
    assert [block.type for block in whole.content] == ["thinking", "text", "tool_use", "tool_use", "thinking", "text"]
    assert (whole.usage.input_tokens, whole.usage.cache_read_input_tokens, whole.usage.output_tokens) == (8, 32, 9)

    streaming = writer()
    events = [event for piece in pieces for event in streaming.write([piece])]
    start, *_, ending, stop = [MESSAGE_EVENT.validate_python(event, strict=True) for event in events]
    assert (start.message.usage.input_tokens, ending.delta.stop_reason, stop.type) == (8, "tool_use", "message_stop")
    indexes = [event["index"] for event in events[1:-2]]
    assert indexes == sorted(indexes)
    for index, block in enumerate(whole.content):
        opening, *deltas, closing = [event for event in events if event.get("index") == index]
        assert closing["type"] == "content_block_stop"
        built = opening["content_block"].copy()
        for key in ("text", "thinking", "signature", "partial_json"):
            if text := "".join(event["delta"].get(key, "") for event in deltas):
                built |= {"input": json.loads(text)} if key == "partial_json" else {key: text}
        assert built == block.model_dump(exclude_none=True)


@pytest.mark.parametrize(
    ("ending", "max_tokens", "expected"),
    [
        ({}, 9, ("end_turn", None)),
        ({"stop_string": "END"}, 9, ("stop_sequence", "END")),
        ({"reason": "length"}, 9, ("max_tokens", None)),
        ({"reason": "length"}, 10, ("model_context_window_exceeded", None)),
    ],
)
def test_stop_reasons(ending, max_tokens, expected):
    message = Message.model_validate(writer(max_tokens).whole(answer(**ending)))
    assert (message.stop_reason, message.stop_sequence) == expected


@pytest.mark.parametrize(("reason", "expected"), [("length", "max_tokens"), ("tool_calls", "end_turn")])
def test_a_call_with_broken_arguments_comes_back_as_text(reason, expected):
    message = writer().whole(answer(*PIECES[4:6], reason=reason))
    assert (message["content"], message["stop_reason"]) == (texts('weather({"city": )'), expected)
