"""OpenAI's messages, as chat templates expect them."""

import difflib
import re
import reprlib
from typing import Any

from smidgen.contracts.template_variables import NOT_VARIABLES
from smidgen.engine.text.tokenizer import Tokenizer
from smidgen.errors import InvalidRequest
from smidgen.server.chat import images
from smidgen.server.chat.content_shapes import Content, Shapes, prints_any_role, shapes_of
from smidgen.server.chat.images import TEXT_AND_IMAGES
from smidgen.server.transport.http_endpoint import Json
from smidgen.server.transport.settings import merge_settings

_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)
_MOST_CUSTOM_ROLES = 64
_TEXT_PARTS = ("text", "refusal")  # each has its text under its type's name


def for_template(messages: list[Json], tokenizer: Tokenizer, has_tools: bool, no_images: str | None) -> list[Json]:
    """`no_images` says why the model takes none. An image's part still has its source."""
    template = tokenizer.chat_template(has_tools)
    own_roles = set(re.findall(r"""role\W{0,2} *[=!]= *['"](\w+)['"]""", template))
    named = {role for message in messages if isinstance(role := message.get("role"), str)}
    others = sorted(named - {*_ROLES, *own_roles})[:_MOST_CUSTOM_ROLES]
    custom_roles = {role for role in others if _is_custom_role(role, tokenizer, has_tools)}
    own_roles |= custom_roles
    checked = [_message(message, f"messages.{place}", own_roles) for place, message in enumerate(messages)]
    images.check_printed(checked, tokenizer, has_tools, no_images)
    roles = {message["role"] for message in checked}
    shapes = {role: shapes_of(tokenizer, has_tools, "user" if role in custom_roles else role) for role in roles}
    return [message | {"content": _shaped(message["content"], shapes[message["role"]])} for message in checked]


def shaped(text: str, tokenizer: Tokenizer, has_tools: bool, role: str) -> Content:
    return _shaped(text, shapes_of(tokenizer, has_tools, role))


def text_of(content: Content) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)


def template_options(variables: Json, add_generation_prompt: bool | None, continue_final_message: bool | None) -> Json:
    """The last two may also be among the variables, as vLLM allows."""
    if reserved := sorted(NOT_VARIABLES & variables.keys()):
        raise InvalidRequest(f"chat_template_kwargs.{reserved[0]} is not supported: it is no variable of a template")
    given = {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
    options = merge_settings(variables, {key: value for key, value in given.items() if value is not None})
    for key in given.keys() & options.keys():
        if not isinstance(options[key], bool):
            raise InvalidRequest(f"chat_template_kwargs.{key} must be true or false, not {reprlib.repr(options[key])}")
    continues = options.get("continue_final_message", False)
    if options.setdefault("add_generation_prompt", not continues) and continues:
        raise InvalidRequest("add_generation_prompt must be false with continue_final_message")
    return options


def _message(given: Json, where: str, own_roles: set[str]) -> Json:
    # Some templates ask only whether a key is there.
    message = {key: value for key, value in given.items() if value is not None and value != []}
    for key in message.keys() & {"audio", "function_call"}:
        raise InvalidRequest(f"{where}.{key} is not supported")
    role = message.get("role")
    if not isinstance(role, str) or (role not in _ROLES and role not in own_roles):  # a template may drop it in silence
        raise InvalidRequest(f"{where}.role must be one of {', '.join(_ROLES)}, not {reprlib.repr(role)}")
    if role == "developer" and role not in own_roles:
        message["role"] = "system"
    for key in sorted(message.keys() & {"reasoning", "reasoning_content"}):  # clients send either, or both
        if not isinstance(message[key], str):
            raise InvalidRequest(f"{where}.{key} must be a string, not {reprlib.repr(message[key])}")
        text = message.pop(key)
        message["reasoning"] = message.get("reasoning") or text
    return message | {"content": content_of(message, where)}


def _is_custom_role(role: str, tokenizer: Tokenizer, has_tools: bool) -> bool:
    """One that the template prints, that is no slip for a usual one, and that it cannot make a control token of."""
    if not _ROLE_NAME.fullmatch(role) or difflib.get_close_matches(role.lower(), (*_ROLES, "function"), cutoff=0.75):
        return False
    return prints_any_role(tokenizer, has_tools) and not any(role in name for name in tokenizer.added_ids)


def content_of(message: Json, where: str) -> Content:
    where += ".content"
    content = message.get("content")
    if content in (None, []) and message["role"] == "assistant":
        content = message.get("refusal") or ""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequest(f"{where} must be a string or a list of parts, not {reprlib.repr(content)}")
    return [_part(part, f"{where}.{place}") for place, part in enumerate(content)]


def _part(part: Any, where: str) -> Json:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "image_url":
        return images.part_from(part, where)
    if kind not in _TEXT_PARTS:
        raise InvalidRequest(f"{where}.type must be text or image_url, not {reprlib.repr(kind)}: {TEXT_AND_IMAGES}")
    text = part.get(kind)
    if not isinstance(text, str):
        raise InvalidRequest(f"{where}.{kind} must be a string, not {reprlib.repr(text)}")
    return part | {"type": "text", "text": text}


def _shaped(content: Content, shapes: Shapes) -> Content:
    """As it was sent, unless the template prints only another shape."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if shapes.one_part and not shapes.string else content
    if images.parts_of(content) or shapes.several_parts or (shapes.one_part and len(content) == 1):
        return content
    if shapes.string:
        return text_of(content)
    return [content[0] | {"text": text_of(content)}] if shapes.one_part else content
