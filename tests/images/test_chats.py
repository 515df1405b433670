"""Where a chat's images stand in its prompt, with real templates and with small ones."""

import pytest

from smidgen.contracts.config import ModelConfig
from smidgen.errors import InvalidRequest
from support.chats import ChatBody, chat_request, prepare
from support.styles import _FILES, OWN, Model

# isort: split
from smidgen.server.protocols.anthropic import mapper as of_messages
from smidgen.server.protocols.anthropic.body import CountBody
from smidgen.server.protocols.openai.responses import mapper as of_responses
from smidgen.server.protocols.openai.responses.body import ResponsesBody
from smidgen.server.transport.http_endpoint import parse_body

# As Mistral's do, it prints images only from the user.
FROM_THE_USER = OWN["QwenXml"].replace(
    "{{ message.content }}",
    "{% if message.role == 'user' and message.content is not string %}{% for part in message.content %}"
    "{{ '[IMG]' if part.type == 'image' else part.text }}{% endfor %}{% else %}{{ message.content }}{% endif %}",
)
TEMPLATES = _FILES | {"from the user": FROM_THE_USER, "only text": OWN["QwenXml"]}
PLACEHOLDERS = {"qwen3_5_think": "<|image_pad|>", "gemma3": "<start_of_image>", "gemma4": "<|image|>"}
PLACEHOLDERS = {name: each for name, each in PLACEHOLDERS.items() if name in TEMPLATES} | {"from the user": "[IMG]"}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]


def image(name):
    return {"type": "image_url", "image_url": {"url": name}}


def text(words):
    return {"type": "text", "text": words}


def call(call_id):
    return {"id": call_id, "type": "function", "function": {"name": "look", "arguments": "{}"}}


def request_of(model, messages, **fields):
    chat = chat_request(ChatBody(messages=messages, **fields))
    return prepare(chat, model.tokenizer, ModelConfig(model="any"), no_images=None).request


@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_the_prompt_is_transformers_own(name):
    def chat(shown):
        first = {"role": "user", "content": [shown("a"), text("Which? "), shown("b")]}
        return [first, {"role": "assistant", "content": "This"}, {"role": "user", "content": [shown("c")]}]

    model = Model(TEMPLATES[name], has_tags=True)
    request = request_of(model, chat(image))
    theirs = chat(lambda _: {"type": "image"})
    assert request.prompt == model.reference.apply_chat_template(theirs, tokenize=False, add_generation_prompt=True)
    assert request.images == ["a", "b", "c"] and request.prompt.count(PLACEHOLDERS[name]) == 3


@pytest.mark.parametrize("goes_on", [False, True])
@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_images_in_tools_results_keep_the_order_of_their_placeholders(name, goes_on):
    messages = [
        {"role": "user", "content": [text("Question"), image("asked")]},
        {"role": "assistant", "tool_calls": [call("one"), call("two")]},
        {"role": "tool", "tool_call_id": "two", "content": [text("Second"), image("second")]},
        {"role": "tool", "tool_call_id": "one", "content": [text("First"), image("first")]},
        *[{"role": "user", "content": [text("More"), image("more")]}] * goes_on,
    ]
    request = request_of(Model(TEMPLATES[name], has_tags=True), messages, tools=TOOLS, tool_choice="required")
    assert request.images == ["asked", "first", "second", *["more"] * goes_on]
    assert request.prompt.count(PLACEHOLDERS[name]) == 3 + goes_on
    assert request.prompt.index("Question") < request.prompt.index("First") < request.prompt.index("Second")


@pytest.mark.parametrize(("name", "role"), [("only text", "user"), ("from the user", "system")])
def test_an_image_that_the_template_would_not_print_is_refused(name, role):
    messages = [{"role": role, "content": [image("a")]}, {"role": "user", "content": "Hello"}]
    with pytest.raises(InvalidRequest, match=f"messages.0: this model's chat template takes no image from the {role}"):
        request_of(Model(TEMPLATES[name], has_tags=True), messages)


def test_images_in_the_results_of_agents():
    shot = {"type": "image", "source": {"type": "url", "url": "shot"}}
    result = {"type": "tool_result", "tool_use_id": "one", "content": [shot, text("a"), text("b")], "is_error": True}
    [message] = of_messages.chat_request(
        parse_body(CountBody, {"messages": [{"role": "user", "content": [result]}]})
    ).messages
    assert message["content"] == [text("Error:"), {"type": "image_url", "image_url": "shot"}, text("a\n\nb")]
    output = {
        "type": "function_call_output",
        "call_id": "one",
        "output": [{"type": "input_image", "image_url": "shot"}],
    }
    [message] = of_responses.chat_request(parse_body(ResponsesBody, {"input": [output]})).messages
    assert message["content"] == [{"type": "image_url", "image_url": "shot"}]


@pytest.mark.parametrize(
    ("kind", "key", "part", "cause"),
    [
        (CountBody, "messages", {"type": "image", "source": {"type": "file", "file_id": "f"}}, "stores no files"),
        (CountBody, "messages", {"type": "image", "source": {"type": "base64"}}, "data"),
        (ResponsesBody, "input", {"type": "input_image", "file_id": "f"}, "stores no files"),
        (ResponsesBody, "input", {"type": "input_image"}, r"input\.0.*content\.0\.image_url"),
        (ResponsesBody, "input", {"type": "input_file"}, "no audio, video or documents"),
    ],
)
def test_parts_that_are_refused(kind, key, part, cause):
    with pytest.raises(InvalidRequest, match=cause):
        parse_body(kind, {key: [{"role": "user", "content": [part]}]})
