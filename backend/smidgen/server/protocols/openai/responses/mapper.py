"""A body of the Responses API as a ChatRequest."""

from collections.abc import Iterator

from smidgen.errors import InvalidRequest
from smidgen.server.chat.request import ChatRequest
from smidgen.server.protocols.agent_apis.transcript import Image, Transcript
from smidgen.server.protocols.openai.responses.body import (
    AllowedTools,
    ChosenFunction,
    Content,
    Function,
    FunctionCall,
    FunctionOutput,
    ImagePart,
    Message,
    ReasoningItem,
    ResponsesBody,
    ToolChoice,
)
from smidgen.server.transport.http_endpoint import Json


def chat_request(body: ResponsesBody) -> ChatRequest:
    if "message.output_text.logprobs" in body.include:
        raise InvalidRequest("include: log-probabilities are not supported here; chat completions has them")
    return ChatRequest(
        messages=_messages(body),
        settings=_settings(body),
        tools=list(_tools(body)),
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort,
        thinking_budget=body.thinking_token_budget,
        template_variables=body.chat_template_kwargs,
    )


def full_name(namespace: str | None, name: str) -> str:
    """The name by which the model knows a function."""
    return f"{namespace}.{name}" if namespace else name


def _messages(body: ResponsesBody) -> list[Json]:
    transcript = Transcript()
    transcript.add_part("system", body.instructions or "")
    for item in body.input:
        match item:
            case Message():
                for each in _parts(item.content) or [""]:
                    transcript.add_part(item.role, each)
            case ReasoningItem():
                for part in item.content or item.summary:
                    transcript.add_reasoning(part.text)
            case FunctionCall():
                transcript.add_call(item.call_id, full_name(item.namespace, item.name), item.arguments)
            case FunctionOutput():
                transcript.add_result(item.call_id, _parts(item.output))
    messages = transcript.messages()
    if not messages:
        raise InvalidRequest("input must have at least one message")
    return messages


def _parts(content: Content) -> list[str | Image]:
    return [Image(part.image_url) if isinstance(part, ImagePart) else part.text for part in content]


def _settings(body: ResponsesBody) -> Json:
    settings = body.sampling_settings()
    if body.max_output_tokens is not None:
        settings["max_tokens"] = body.max_output_tokens
    form = body.text.format
    if (form.type == "json_schema") != (form.json_schema is not None):
        raise InvalidRequest("text.format.schema must be given with the type json_schema, and only with it")
    if form.type == "json_schema":
        settings["structured_outputs"] = {"json": form.json_schema, "strict": form.strict}
    elif form.type == "json_object":
        settings["structured_outputs"] = {"json_object": True}
    return settings


def _tools(body: ResponsesBody) -> Iterator[Json]:
    for tool in body.tools:
        if isinstance(tool, Function):
            yield _tool(tool, tool.name, tool.description)
            continue
        for place, function in enumerate(tool.tools):
            # Templates know no namespaces, so the model reads of one in its first function.
            descriptions = [function.description] if place else [tool.description, function.description]
            yield _tool(function, full_name(tool.name, function.name), "\n\n".join(filter(None, descriptions)))


def _tool(function: Function, name: str, description: str | None) -> Json:
    shown = {"name": name, "description": description, "parameters": function.parameters, "strict": function.strict}
    return {"type": "function", "function": shown}


def _tool_choice(choice: ToolChoice) -> str | Json:
    if isinstance(choice, ChosenFunction):
        return {"type": "function", "function": {"name": full_name(choice.namespace, choice.name)}}
    if isinstance(choice, AllowedTools):
        allowed = {"mode": choice.mode, "tools": [_tool_choice(tool) for tool in choice.tools]}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    return choice.mode
