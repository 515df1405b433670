"""A small tokenizer and chat template for each form of tool call."""

import json
from dataclasses import dataclass

from support.models import write_byte_tokenizer

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "The weather in a city.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"$ref": "#/$defs/item"}},
                "required": ["city"],
                "additionalProperties": False,
                "$defs": {"item": {"enum": ["Oslo", "Köln"]}},
            },
        },
    },
    {
        "type": "function",
        "function": {
            "name": "weather.add",
            "parameters": {
                "properties": {"terms": {"type": "array", "items": {"$ref": "#/$defs/item"}, "maxItems": 2}},
                "required": ["terms"],
                "additionalProperties": False,
                "$defs": {"item": {"type": "integer", "minimum": 0, "maximum": 99}},  # the same name, for another thing
            },
        },
    },
    {"type": "function", "function": {"name": "now"}},
]
SCHEMAS = {each["function"]["name"]: each["function"].get("parameters", {"const": {}}) for each in TOOLS}


@dataclass(frozen=True)
class Writing:
    """How a model writes calls, and which of the marks are tokens."""

    call: str  # with NAME and ARGUMENTS
    before: str = ""
    between: str = ""
    after: str = ""
    special: tuple = ()
    added: tuple = ()
    header: str = "\n"
    check: str = ""  # what the template demands of each call

    def written(self, *calls):
        each = (self.call.replace("NAME", name).replace("ARGUMENTS", arguments) for name, arguments in calls)
        return self.before + self.between.join(each) + self.after

    def template(self):
        call = self.call.replace("NAME", "{{ call.function.name }}")
        call = call.replace("ARGUMENTS", "{{ call.function.arguments | tojson }}")
        return (
            "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
            "{% for message in messages %}{{ message.role + " + repr(self.header) + " + message.content }}"
            "{% if 'tool_calls' in message %}" + self.before + "{% for call in message.tool_calls %}" + self.check
            + call + "{{ '' if loop.last else " + repr(self.between) + " }}{% endfor %}" + self.after + "{% endif %}"
            "{{ message.tool_call_id }}{{ eos_token }}{% endfor %}"
            "{% if add_generation_prompt %}assistant{{ " + repr(self.header) + " }}{% endif %}"
        )  # fmt: skip

    def write_tokenizer(self, folder, template=None):
        """Like Llama's, it adds a BOS, and so does the template."""
        from tokenizers import Tokenizer, processors

        write_byte_tokenizer(folder)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(list(self.special))
        tokenizer.add_tokens(list(self.added))
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 254)])
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(template or self.template())
        if not (folder / "config.json").exists():
            (folder / "config.json").write_text(json.dumps({"model_type": "llama", "eos_token_id": 255}))


_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
_TAGGED, _TAGS = f"<tool_call>\n{_OBJECT}\n</tool_call>", ("<tool_call>", "</tool_call>")
_NINE = "{% if call.id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"
WRITINGS = {
    "llama": Writing(
        _OBJECT.replace("arguments", "parameters"),
        between="; ",
        special=("<|python_tag|>", "<|eom_id|>", "<|end_header_id|>"),
        header="<|end_header_id|>\n\n",
        check="{% if not loop.first %}{{ raise_exception('one call at a time') }}{% endif %}",
    ),
    "qwen": Writing(_TAGGED, between="\n", added=(*_TAGS, "<think>", "</think>")),
    "hermes-special": Writing(_TAGGED, between="\n", special=_TAGS),
    "hermes-plain": Writing(_TAGGED, between="\n"),
    "mistral": Writing(_OBJECT, "[TOOL_CALLS][", ", ", "]", special=("[TOOL_CALLS]",), check=_NINE),
    "mistral-added": Writing(_OBJECT, "[TOOL_CALLS] [", ", ", "]", added=("[TOOL_CALLS]",), check=_NINE),
    "mistral-args": Writing("[TOOL_CALLS]NAME[ARGS]ARGUMENTS", special=("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")),
}
