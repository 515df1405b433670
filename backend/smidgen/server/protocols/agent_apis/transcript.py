"""Gathers a conversation's parts into the messages of a chat."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from smidgen.server.transport.http_endpoint import Json


class Image(NamedTuple):
    url: str


@dataclass
class _Turn:
    role: str
    parts: list[str | Image] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    answered_call: str | None = None

    def message(self) -> Json:
        message: Json = {"role": self.role, "content": self._content()}
        if self.thoughts:
            message["reasoning"] = "\n".join(self.thoughts)
        if self.calls:
            message["tool_calls"] = self.calls
        if self.answered_call is not None:
            message["tool_call_id"] = self.answered_call
        return message

    def _content(self) -> str | list[Json]:
        """Neighbouring texts are joined, since many templates print parts with nothing between them."""
        content: list[Json] = []
        for are_images, parts in groupby(self.parts, lambda part: isinstance(part, Image)):
            if are_images:
                content += [{"type": "image_url", "image_url": part.url} for part in parts if isinstance(part, Image)]
            else:
                content.append({"type": "text", "text": "\n\n".join(map(str, parts))})
        has_images = any(isinstance(part, Image) for part in self.parts)
        return content if has_images else "".join(part["text"] for part in content)


class Transcript:
    """Neighbouring parts of one role make one message, as templates want the roles to alternate."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def add_part(self, role: str, part: str | Image) -> None:
        if role in ("system", "developer"):
            if not part:
                return
            # Many templates take a system message only at the start, and moving it there would spoil the prefix cache.
            has_begun = bool(self._turns) and self._turns[-1].role != "system"
            role = "user" if has_begun else "system"
        turn = self._turn_of(role)
        if part:
            turn.parts.append(part)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn_of("assistant").thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn_of("assistant").calls.append(call)

    def add_result(self, call_id: str, parts: list[str | Image]) -> None:
        self._turns.append(_Turn("tool", parts, answered_call=call_id))

    def messages(self) -> list[Json]:
        return [turn.message() for turn in self._turns]

    def _turn_of(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]
