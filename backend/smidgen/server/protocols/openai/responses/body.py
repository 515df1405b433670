"""The body of POST responses."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import PydanticCustomError

from smidgen.errors import InvalidRequest
from smidgen.server.chat.images import TEXT_AND_IMAGES
from smidgen.server.protocols.agent_apis.fields import (
    NO_FILES,
    NO_HOSTED_TOOLS,
    Body,
    Listed,
    Options,
    Part,
    of_type,
    or_one_string,
)
from smidgen.server.transport.http_endpoint import Json

_NEED_STORAGE = ("previous_response_id", "conversation", "prompt", "background")
# These say who asks, or how to bill, store or speed up the call. max_tool_calls counts only hosted tools.
_IGNORED = {
    "client_metadata", "max_tool_calls", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
    "safety_identifier", "service_tier", "store", "stream_options", "user",
}  # fmt: skip


class TextPart(Part):
    text: str


class ImagePart(Part):
    image_url: str


def _read_part(part: Json) -> TextPart | ImagePart:
    if part["type"] != "input_image":
        return TextPart.model_validate({"text": part.get("refusal")} if part["type"] == "refusal" else part)
    if part.get("file_id") and not part.get("image_url"):
        raise PydanticCustomError("unsupported", "file_id is not supported: {why}", {"why": NO_FILES})
    return ImagePart.model_validate(part)


# Validators run from the last to the first.
_Part = Annotated[
    TextPart | ImagePart,
    BeforeValidator(_read_part),
    of_type("input_text", "input_image", "output_text", "text", "refusal", otherwise=TEXT_AND_IMAGES),
]
Content = Annotated[Listed[_Part], or_one_string("text")]


class Message(Part):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Part):
    type: Literal["reasoning"]
    content: Listed[TextPart] = Field(default_factory=list)
    summary: Listed[TextPart] = Field(default_factory=list)


class FunctionCall(Part):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class FunctionOutput(Part):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


_Item = Annotated[
    Message | ReasoningItem | FunctionCall | FunctionOutput,
    Field(discriminator="type"),
    of_type(
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        otherwise="this server stores no conversation and runs no hosted tools",
    ),
]


class Function(Part):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Namespace(Part):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Listed[Annotated[Function, of_type("function", otherwise=NO_HOSTED_TOOLS)]]


_Tool = Annotated[
    Function | Namespace, Field(discriminator="type"), of_type("function", "namespace", otherwise=NO_HOSTED_TOOLS)
]


class ChosenMode(Part):
    type: Literal["mode"]
    mode: Literal["none", "auto", "required"]


class ChosenFunction(Part):
    type: Literal["function"]
    name: str
    namespace: str | None = None


class AllowedTools(Part):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Listed[Annotated[ChosenFunction, of_type("function", otherwise=NO_HOSTED_TOOLS)]]


ToolChoice = Annotated[
    ChosenMode | ChosenFunction | AllowedTools,
    Field(discriminator="type"),
    of_type("function", "allowed_tools", "mode", otherwise=NO_HOSTED_TOOLS),
    BeforeValidator(lambda choice: {"type": "mode", "mode": choice} if isinstance(choice, str) else choice),
]


class Format(Options):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "response"
    description: str | None = None
    json_schema: Json | None = Field(default=None, alias="schema")
    strict: bool = False


class TextOptions(Options):
    unsupported: ClassVar = {"verbosity": ("medium",)}

    format: Format = Format()


class ReasoningOptions(Options):
    other_fields = frozenset({"context", "generate_summary", "summary"})
    unsupported: ClassVar = {"mode": ("standard",)}

    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ResponsesBody(Body):
    other_fields = Body.other_fields.union(_IGNORED, _NEED_STORAGE)
    unsupported: ClassVar = Body.unsupported | {
        "context_management": ([],),
        "moderation": (),
        "truncation": ("disabled",),
    }

    input: Annotated[
        Listed[_Item],
        BeforeValidator(lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given),
    ]
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    tools: Listed[_Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ChosenMode(type="mode", mode="auto")
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking_token_budget: int | None = Field(default=None, ge=0)
    include: Listed[str] = Field(default_factory=list)
    metadata: Json = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_needs_storage(cls, values: Json) -> Any:
        for key in _NEED_STORAGE:
            if values.get(key):
                raise InvalidRequest(
                    f"{key} is not supported: this server stores no conversation, so send it all in input"
                )
        return values
