"""For a template with no format of its own. A grammar makes the model write each call as a line of JSON.

Nothing tells such a call from text, so one must be required. What the template has no place for is written as text.
"""

import json

from smidgen.server.chat import conversation, images
from smidgen.server.chat.formats.cursor import Step
from smidgen.server.chat.formats.format import ChatFormat
from smidgen.server.chat.formats.grammar import Grammar
from smidgen.server.chat.formats.json_calls import JsonCallParser, object_rule
from smidgen.server.chat.tools import Tool
from smidgen.server.transport.http_endpoint import Json


class _Parser(JsonCallParser):
    def text_and_calls(self) -> Step[None]:
        while (yield from self.attempt(self.call_object())):
            pass
        yield from self.pass_until((), self.text)


class _Grammar(Grammar):
    def calls(self) -> str:
        return r'call ("\n" call)*' if self.turn.is_parallel else "call"

    def call(self, tool: Tool, arguments: str) -> str:
        return object_rule(tool.name, "arguments", arguments)


class Generic(ChatFormat):
    how_to_call = 'To call one, answer with only {"name": <its name>, "arguments": <a JSON object>}.'
    parser_type = _Parser
    grammar_type = _Grammar

    def history(self, messages: list[Json], tools: list[Json] | None) -> list[Json]:
        messages = super().history(messages, tools)
        return self._with_calls_as_text(messages) if tools and not self.template.shows_calls else messages

    def _with_calls_as_text(self, messages: list[Json]) -> list[Json]:
        shown: list[Json] = []
        follows_result = False
        for message in messages:
            text = conversation.text_of(message["content"])
            role = message["role"]
            if calls := message.pop("tool_calls", None):
                lines = [text, *(json.dumps(call["function"], ensure_ascii=False) for call in calls)]
                message = self.saying(message, "\n".join(filter(None, lines)))
            elif role == "tool":
                text = f"The tool's result: {text}"
                message = self.saying({"role": "user", "content": message["content"]}, text)
            if follows_result and message["role"] == "user":  # many templates demand that the roles alternate
                before = shown[-1]["content"]
                both = [*images.parts_of(before), *images.parts_of(message["content"])]
                shown[-1] = self.saying(shown[-1] | {"content": both}, f"{conversation.text_of(before)}\n\n{text}")
            else:
                shown.append(message)
            follows_result = role == "tool"
        return shown
