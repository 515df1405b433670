"""The bodies of POST messages and POST messages/count_tokens."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator
from pydantic_core import PydanticCustomError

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

# These say who asks, or how to bill, place or speed up the call.
_IGNORED = {"betas", "cache_control", "diagnostics", "inference_geo", "metadata", "service_tier", "speed"}


class TextBlock(Part):
    type: Literal["text"]
    text: str


_Texts = Annotated[
    Listed[Annotated[TextBlock, of_type("text", otherwise="only text can stand here")]], or_one_string("text")
]


class _Base64Source(Part):
    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        """Its media_type is passed over: the file itself says what it is."""
        return f"data:;base64,{self.data}"


class _UrlSource(Part):
    type: Literal["url"]
    url: str


class ImageBlock(Part):
    type: Literal["image"]
    source: Annotated[
        _Base64Source | _UrlSource, Field(discriminator="type"), of_type("base64", "url", otherwise=NO_FILES)
    ]


class ThinkingBlock(Part):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""  # a redacted one is another server's, which no model here can read


class ToolUse(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolReference(Part):
    """What a client's own search for tools finds. The model has been shown them all."""

    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


_ResultBlock = Annotated[
    TextBlock | ImageBlock | ToolReference,
    Field(discriminator="type"),
    of_type("text", "image", "tool_reference", otherwise=TEXT_AND_IMAGES),
]


class ToolResult(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Listed[_ResultBlock], or_one_string("text")] = Field(default_factory=list)
    is_error: bool = False


class Tool(Part):
    name: str
    description: str | None = None
    input_schema: Json
    input_examples: Listed[Json] = Field(default_factory=list)
    strict: bool = False


_Tool = Annotated[Tool, of_type("custom", otherwise=NO_HOSTED_TOOLS)]


class NamedTool(Part):
    type: Literal["tool_reference"]
    name: str


class DefinedTool(Part):
    type: Literal["tool_definition"]
    definition: _Tool


class ToolChange(Part):
    """Claude Code sends one when an MCP server comes or goes."""

    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[
        NamedTool | DefinedTool,
        Field(discriminator="type"),
        of_type("tool_reference", "tool_definition", otherwise=NO_HOSTED_TOOLS),
    ]


_Block = Annotated[
    TextBlock | ImageBlock | ThinkingBlock | ToolUse | ToolResult | ToolChange,
    Field(discriminator="type"),
    of_type(
        "text",
        "image",
        "thinking",
        "redacted_thinking",
        "tool_use",
        "tool_result",
        "tool_addition",
        "tool_removal",
        otherwise=f"{TEXT_AND_IMAGES}, and this server runs no hosted tools",
    ),
]


class Effort(Options):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class Message(Part):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Listed[_Block], or_one_string("text")] = Field(default_factory=list)
    # Only a system message has these two, and it may then have no content.
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: Effort | None = None

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if "content" not in self.model_fields_set and self.output_config is None:
            raise PydanticCustomError("missing", "content is required")
        return self


class ToolChoice(Options):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Options):
    other_fields = frozenset({"display"})

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]  # the last is how newer models are told not to
    budget_tokens: int | None = Field(default=None, ge=0)


class Format(Options):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(Effort):
    format: Format | None = None


class _Edit(Part):
    """Claude Code always sends this one. What reasoning stays in the prompt is the template's choice."""


class ContextManagement(Part):
    edits: Listed[
        Annotated[_Edit, of_type("clear_thinking_20251015", otherwise="this server does not edit a conversation")]
    ] = Field(default_factory=list)


class CountBody(Body):
    other_fields = Body.other_fields - {"stop"} | _IGNORED
    unsupported: ClassVar = Body.unsupported | {
        "compaction": (),
        "container": (),
        "stop": (),
        "thread": (),
    }

    messages: Listed[Message] = Field(min_length=1)
    system: _Texts = Field(default_factory=list)
    max_tokens: int | None = Field(default=None, ge=1)
    stop_sequences: Listed[str] = Field(default_factory=list)
    tools: Listed[_Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # the older place of output_config.format
    context_management: ContextManagement | None = None


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=1)
