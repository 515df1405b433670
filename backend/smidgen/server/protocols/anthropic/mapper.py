"""A body of the Messages API as a ChatRequest."""

from pydantic_core import to_json

from smidgen.errors import InvalidRequest
from smidgen.server.chat.request import ChatRequest
from smidgen.server.protocols.agent_apis.transcript import Image, Transcript
from smidgen.server.protocols.anthropic.body import (
    CountBody,
    DefinedTool,
    ImageBlock,
    TextBlock,
    ThinkingBlock,
    Tool,
    ToolChange,
    ToolChoice,
    ToolResult,
    ToolUse,
)
from smidgen.server.transport.http_endpoint import Json

# Claude Code's first system block. It is not meant for the model, and differs each time, so no prefix would be cached.
_BILLING_HEADER = "x-anthropic-billing-header:"


def chat_request(body: CountBody) -> ChatRequest:
    messages = _messages(body)
    thinks = None if body.thinking is None else body.thinking.type in ("enabled", "adaptive")
    return ChatRequest(
        messages=messages,
        settings=_settings(body),
        max_tokens_may_shrink=True,  # the API demands it, so clients send a large number whatever the model
        tools=[_tool(tool) for tool in _tools_on_offer(body)],
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        thinking=thinks,
        reasoning_effort=None if thinks is False else _effort(body),  # which would turn it on again
        thinking_budget=body.thinking.budget_tokens if body.thinking and thinks else None,
        template_variables=body.chat_template_kwargs,
        continue_final_message=_is_prefill(messages[-1]) or None,
    )


def _is_prefill(last: Json) -> bool:
    return last["role"] == "assistant" and "tool_calls" not in last


def _messages(body: CountBody) -> list[Json]:
    transcript = Transcript()
    for instruction in body.system:
        transcript.add_part("system", _without_billing_header(instruction.text))
    last_question = max((place for place, each in enumerate(body.messages) if each.role == "user"), default=0)
    for place, message in enumerate(body.messages):
        if message.role == "system" and message.clear_at == "next_user_message" and place < last_question:
            continue
        for block in message.content:
            match message.role, block:
                case "system", ToolChange():
                    pass
                case _, TextBlock(text=text):
                    transcript.add_part(message.role, text)
                case "user", ImageBlock(source=source):
                    transcript.add_part("user", Image(source.url))
                case "assistant", ThinkingBlock(thinking=text):
                    transcript.add_reasoning(text)
                case "assistant", ToolUse() as call:
                    transcript.add_call(call.id, call.name, call.input)
                case "user", ToolResult() as result:
                    transcript.add_result(result.tool_use_id, _parts_of(result))
                case _:
                    raise InvalidRequest(f"messages.{place}: the role {message.role} cannot have a {block.type} block")
    messages = transcript.messages()
    if messages and messages[-1] == {"role": "assistant", "content": ""}:  # an empty prefill
        messages.pop()
    if not messages:
        raise InvalidRequest("messages must have some content")
    return messages


def _parts_of(result: ToolResult) -> list[str | Image]:
    parts = [Image(part.source.url) if isinstance(part, ImageBlock) else part.text for part in result.content]
    if not result.is_error:
        return parts
    return [f"Error: {parts[0]}", *parts[1:]] if parts and isinstance(parts[0], str) else ["Error:", *parts]


def _without_billing_header(text: str) -> str:
    """Only its line goes, since a gateway may have joined the blocks."""
    return text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text


def _settings(body: CountBody) -> Json:
    settings = body.sampling_settings()
    if body.max_tokens is not None:
        settings["max_tokens"] = body.max_tokens
    if body.stop_sequences:
        settings["stop"] = body.stop_sequences
    if body.output_format and body.output_config.format:
        raise InvalidRequest("output_format is the older name of output_config.format: give only one")
    if form := body.output_config.format or body.output_format:
        settings["structured_outputs"] = {"json": form.json_schema, "strict": True}
    return settings


def _effort(body: CountBody) -> str | None:
    """The last that is given."""
    configs = [body.output_config, *(message.output_config for message in body.messages)]
    return next((config.effort for config in reversed(configs) if config and config.effort), None)


def _tools_on_offer(body: CountBody) -> list[Tool]:
    """At the end of the conversation. Templates have one place for tools, so the changes are not shown in theirs."""
    defined: dict[str, Tool] = {}
    removed: set[str] = set()
    for change in (block for message in body.messages for block in message.content if isinstance(block, ToolChange)):
        if isinstance(change.tool, DefinedTool):
            name = change.tool.definition.name
            defined[name] = change.tool.definition
        else:
            name = change.tool.name
        if change.type == "tool_removal":
            removed.add(name)
        else:
            removed.discard(name)
    tools = [*(tool for tool in body.tools if tool.name not in defined), *defined.values()]
    return [tool for tool in tools if tool.name not in removed]


def _tool(tool: Tool) -> Json:
    description = tool.description
    if tool.input_examples:  # templates have no other place for them
        description = f"{description or ''}\n\nExample inputs: {to_json(tool.input_examples).decode()}".lstrip()
    function = {"name": tool.name, "description": description, "parameters": tool.input_schema, "strict": tool.strict}
    return {"type": "function", "function": function}


def _tool_choice(choice: ToolChoice) -> str | Json:
    if (choice.type == "tool") != (choice.name is not None):
        raise InvalidRequest("tool_choice.name must be given with the type tool, and only with it")
    if choice.type == "tool":
        return {"type": "function", "function": {"name": choice.name}}
    return "required" if choice.type == "any" else choice.type
