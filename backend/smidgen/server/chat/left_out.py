"""The check that a chat's template leaves nothing out of the prompt.

What a template prints can depend on a message's place, so the chat is rendered once more, with a label in place of each
text and of each function's name and description. Reasoning gets none: templates leave it out on purpose.
"""

import re
from collections.abc import Callable

from smidgen.errors import InvalidRequest
from smidgen.server.transport.http_endpoint import Json

Render = Callable[[list[Json], list[Json] | None], str]  # of messages and tools

_LABEL = re.compile(r"label_\d+_here", re.IGNORECASE)


def whole_prompt(render: Render, messages: list[Json], tools: list[Json] | None) -> str:
    """Raises InvalidRequest if it would lack a part of the chat."""
    prompt = render(messages, tools)  # first, since this checks the chat's form
    complaint = _complaint(render, messages, tools)
    if complaint is None:
        return prompt
    moved = _with_system_in_last_question(render, messages)
    if moved is None or _complaint(render, moved, tools):
        raise InvalidRequest(complaint)
    return render(moved, tools)


def _complaint(render: Render, messages: list[Json], tools: list[Json] | None) -> str | None:
    labels = _Labels()
    messages = [labels.message(message, f"messages.{place}") for place, message in enumerate(messages)]
    tools = tools and [labels.function(tool, f"tools.{place}", "tool") for place, tool in enumerate(tools)]
    try:
        text = render(messages, tools)
    except InvalidRequest:  # this template looks into the texts, and it took the real ones
        return None
    printed = {label.lower() for label in _LABEL.findall(text)}
    return next((complaint for label, complaint in labels.complaints.items() if label not in printed), None)


def _with_system_in_last_question(render: Render, messages: list[Json]) -> list[Json] | None:
    """None unless that is where the template itself prints the system message.

    Mistral's older ones print it there only if the question ends the chat, and so lose it after a tool's result.
    """
    system, *turns = messages
    last = max((place for place, turn in enumerate(turns) if turn["role"] == "user"), default=None)
    if system["role"] != "system" or last is None:
        return None
    if not isinstance(system["content"], str) or not isinstance(turns[last]["content"], str):
        return None
    probe = {"role": "user", "content": "Hello"}
    try:
        if render([system, probe], None) != render([_joined(system, probe)], None):
            return None
    except InvalidRequest:
        return None
    turns[last] = _joined(system, turns[last])
    return turns


def _joined(system: Json, question: Json) -> Json:
    return question | {"content": f"{system['content']}\n\n{question['content']}"}


class _Labels:
    def __init__(self) -> None:
        self.complaints: dict[str, str] = {}  # for each label, if it is not printed

    def message(self, message: Json, where: str) -> Json:
        if calls := message.get("tool_calls"):
            # Its text counts as reasoning: the templates of Llama, Mistral and gpt-oss print only the calls.
            calls = [self.function(call, f"{where}.tool_calls.{place}", "call") for place, call in enumerate(calls)]
            return message | {"tool_calls": calls}
        what = f"{message['role']} message"
        content = message["content"]
        if isinstance(content, str):
            return message | {"content": content and self._new(where, what)}
        parts = [part | {"text": self._new(where, what)} if part.get("text") else part for part in content]
        return message | {"content": parts}

    def function(self, holder: Json, where: str, what: str) -> Json:
        label = self._new(where, what)
        return holder | {"function": holder["function"] | {"name": label, "description": label}}

    def _new(self, where: str, what: str) -> str:
        label = f"label_{len(self.complaints)}_here"
        self.complaints[label] = (
            f"{where}: this model's chat template would leave out this {what}, so the model would never see it"
        )
        return label
