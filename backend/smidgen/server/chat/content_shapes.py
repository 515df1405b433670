"""The shapes of content that a chat template prints. They are found by trying them, since they can differ by role."""

import re
import weakref
from dataclasses import dataclass

from smidgen.engine.text.tokenizer import Tokenizer
from smidgen.errors import InvalidRequest
from smidgen.server.transport.http_endpoint import Json

Content = str | list[Json]

_READS_A_PART = re.compile(r"""\.text\b|['"]text['"]""")
# A template that prints the unknown key has printed the list itself.
_PARTS = [{"type": "text", "text": text, "probe-key": ""} for text in ("probe-one", "probe-two")]
_TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": "A tool.", "parameters": {"type": "object", "properties": {}}},
}
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "probe", "arguments": {}}}


@dataclass(frozen=True)
class Shapes:
    """All are false for a template that refuses every probe, as one does that needs a part's own fields."""

    string: bool
    one_part: bool
    several_parts: bool


_probed = weakref.WeakKeyDictionary[Tokenizer, dict[tuple[bool, str], Shapes]]()
_probed_for_images = weakref.WeakKeyDictionary[Tokenizer, dict[tuple[bool, str], bool]]()


def shapes_of(tokenizer: Tokenizer, has_tools: bool, role: str) -> Shapes:
    known = _probed.setdefault(tokenizer, {})
    if (has_tools, role) not in known:
        known[has_tools, role] = _probe(tokenizer, has_tools, role)
    return known[has_tools, role]


def prints_any_role(tokenizer: Tokenizer, has_tools: bool) -> bool:
    shapes = shapes_of(tokenizer, has_tools, "user")
    message = {"role": "probe-role", "content": "Hello" if shapes.string else _PARTS[:1]}
    try:
        return "probe-role" in tokenizer.render_chat([message], [_TOOL] if has_tools else None)
    except InvalidRequest:
        return False


def prints_images(tokenizer: Tokenizer, has_tools: bool, role: str) -> bool:
    known = _probed_for_images.setdefault(tokenizer, {})
    if (has_tools, role) not in known:
        known[has_tools, role] = _probe_images(tokenizer, has_tools, role)
    return known[has_tools, role]


def _probe_images(tokenizer: Tokenizer, has_tools: bool, role: str) -> bool:
    def rendered(content: Content) -> str:
        return tokenizer.render_chat(_chat(role, content, "Hello"), [_TOOL] if has_tools else None)

    try:
        with_image = rendered([*_PARTS[:1], {"type": "image"}])
        return "probe-key" not in with_image and with_image != rendered(_PARTS[:1])
    except InvalidRequest:
        return False


def _probe(tokenizer: Tokenizer, has_tools: bool, role: str) -> Shapes:
    if not _READS_A_PART.search(tokenizer.chat_template(has_tools)):
        return Shapes(string=True, one_part=False, several_parts=False)

    def prints(content: Content, last_words: str) -> bool:
        # The other turns must be in a shape that the template takes too.
        for other in ("Hello", [{"type": "text", "text": "Hello"}]):
            try:
                text = tokenizer.render_chat(_chat(role, content, other), [_TOOL] if has_tools else None)
            except InvalidRequest:
                continue
            return "probe-one" in text and last_words in text and "probe-key" not in text
        return False

    return Shapes(
        string=prints("probe-one", "probe-one"),
        one_part=prints(_PARTS[:1], "probe-one"),
        several_parts=prints(_PARTS, "probe-two"),
    )


def _chat(role: str, content: Content, other: Content) -> list[Json]:
    """The shortest in which the role has its usual place."""
    message = {"role": role, "content": content}
    question = {"role": "user", "content": other}
    if role == "user":
        return [message]
    if role in ("system", "developer"):
        return [message, question]
    if role == "tool":
        call = {"role": "assistant", "content": other, "tool_calls": [_CALL]}
        return [question, call, message | {"tool_call_id": _CALL["id"], "name": "probe"}]
    return [question, message]
