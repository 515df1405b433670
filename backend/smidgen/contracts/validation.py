"""Pydantic models whose failures are our own errors, each naming the field and what it allows."""

import difflib
import functools
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from smidgen.errors import SmidgenError

_KINDS = {"integer": "a whole number", "number": "a number", "boolean": "true or false", "string": "a string"}
_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most"}


def unknown_name(kind: str, name: str, known: Collection[str]) -> str:
    """The message for a misspelt name: the nearest right one, or else all of them."""
    nearest = difflib.get_close_matches(name[:100].lower(), known, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"the known ones are {', '.join(known)}"
    return f"unknown {kind} {name[:100]!r}; {hint}"


def _describe(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(_describe(option) for option in schema["anyOf"] if option.get("type") != "null")
    if "$ref" in schema:  # nested settings, which explain their own mistakes
        return "a JSON object"
    if "enum" in schema:
        return "one of " + ", ".join(schema["enum"])
    if schema["type"] == "array":
        length = f" of at most {schema['maxItems']}" if "maxItems" in schema else ""
        length = length.replace("at most", f"{schema['minItems']} to") if "minItems" in schema else length
        return f"a list{length}, each item {_describe(schema['items'])}"
    if schema["type"] == "object" and schema["additionalProperties"] is True:
        return "a mapping of names to values"
    if schema["type"] == "object":
        keys = schema.get("keys", "names")
        return f"a mapping of {keys}, each to {_describe(schema['additionalProperties'])}"
    if schema.get("minLength"):
        return "a non-empty string"
    if "minimum" in schema and schema["minimum"] == schema.get("maximum"):
        return str(schema["minimum"])
    bounds = " and ".join(f"{words} {schema[key]}" for key, words in _BOUNDS.items() if key in schema)
    return _KINDS[schema["type"]] + (f" ({bounds})" if bounds else "")


class Settings(BaseModel):
    """Frozen, checked settings. Numbers and booleans may be given as strings, and None means the default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    error_type: ClassVar[type[SmidgenError]]
    key_kind: ClassVar[str]  # what a field is called in messages

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**self._normalize(values))
        except ValidationError as error:
            raise self.error_type(self._explain(error.errors()[0])) from None

    @classmethod
    def _normalize(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_boolean_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation not in (bool, bool | None):
            raise ValueError
        return value

    @classmethod
    @functools.cache
    def allowed(cls, key: str) -> str:
        """What a field accepts, in words."""
        return _describe(cls.model_json_schema()["properties"][key])

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        key = str(problem["loc"][0]) if problem["loc"] else ""
        if key not in cls.model_fields:
            return unknown_name(cls.key_kind, key, cls.model_fields)
        if problem["type"] == "missing":
            return f"{key} is required: {cls.model_fields[key].description}"
        return f"{key} must be {cls.allowed(key)}, not {reprlib.repr(problem['input'])}"

    def replace(self, **changes: Any) -> Self:
        """A copy with some values changed, checked like a new one."""
        return type(self)(**{key: getattr(self, key) for key in self.model_fields_set} | changes)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        # Pydantic's own skips validation, which would let a wrong value reach the worker.
        return self.replace(**update or {})
