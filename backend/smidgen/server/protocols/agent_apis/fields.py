"""The reading of a body and its parts."""

import json
import reprlib
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, FailFast, Field, model_validator
from pydantic_core import PydanticCustomError

from smidgen.contracts.sampling import SETTING_NAMES
from smidgen.errors import InvalidRequest
from smidgen.server.transport.http_endpoint import Json
from smidgen.server.unknown_fields import FOREIGN, OF_CHAT_APIS, ignore_unknown

T = TypeVar("T")
Listed = Annotated[list[T], FailFast()]  # or thousands of wrong items would make thousands of errors

NO_FILES = "this server stores no files, so send the image itself"
NO_HOSTED_TOOLS = "this server runs no hosted tools, and takes only functions that the caller runs"

# Each API has its own name for the length and the form, and neither reply has log-probabilities here.
_SAMPLING = SETTING_NAMES - {"guided_decoding", "logprobs", "max_tokens", "prompt_logprobs", "structured_outputs"}
# Chat completions' own, which must not pass for a gateway's additions.
_OTHER_SETTINGS = (
    "guided_choice", "guided_decoding", "guided_grammar", "guided_json", "guided_regex", "ignore_eos_token",
    "max_completion_tokens", "max_tokens", "structured_outputs",
)  # fmt: skip


class Part(BaseModel):
    """A null means the default. Other fields are passed over, since clients send back whatever they were given."""

    model_config = ConfigDict(extra="ignore", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        return {key: values[key] for key in values if values[key] is not None} if isinstance(values, dict) else values


class Options(Part):
    """An unknown field is logged, and a near miss is refused."""

    model_config = ConfigDict(extra="allow")

    other_fields: ClassVar[frozenset[str]] = frozenset()  # known, and not checked here
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}  # each with the values at which it changes nothing

    @model_validator(mode="after")
    def _check_others(self) -> Self:
        given = self.model_extra or {}
        for key, neutral in self.unsupported.items():
            if key in given and given[key] not in neutral:
                other_than = f" other than {' or '.join(map(json.dumps, neutral))}" if any(neutral) else ""
                raise InvalidRequest(f"{key}{other_than} is not supported")
        known = {*type(self).model_fields, *self.other_fields, *self.unsupported}
        ignore_unknown([key for key in given if key not in known], known)
        return self


class Body(Options):
    """Beside its API's own fields, it takes those that vLLM adds to a chat."""

    other_fields = _SAMPLING
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = (
        dict.fromkeys(FOREIGN, ("", [], {})) | dict.fromkeys(_OTHER_SETTINGS, ()) | OF_CHAT_APIS
    )

    model: str | None = None
    stream: bool = False
    chat_template_kwargs: Json = Field(default_factory=dict)

    def sampling_settings(self) -> Json:
        return {key: value for key, value in (self.model_extra or {}).items() if key in _SAMPLING}


def of_type(*kinds: str, otherwise: str) -> BeforeValidator:
    """Refuses a part of another type, with the reason. The first is the default."""

    def check(part: Any) -> Any:
        if not isinstance(part, dict):
            raise PydanticCustomError("model_type", "not an object")
        kind = part.get("type") or kinds[0]
        if kind not in kinds:
            message = "the type {kind} is not supported: " + otherwise
            raise PydanticCustomError("unsupported", message, {"kind": reprlib.repr(kind)})
        return part | {"type": kind}

    return BeforeValidator(check)


def or_one_string(key: str) -> BeforeValidator:
    """A string stands for a list of one part, which has it under `key`."""
    return BeforeValidator(lambda value: [{key: value}] if isinstance(value, str) else value)
