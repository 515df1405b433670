"""JSON schemas of the kinds that callers send."""

from typing import Literal

from pydantic import BaseModel, Field


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    name: str | None = Field(max_length=8)


class Home(BaseModel, extra="forbid"):
    pet: Cat | Dog = Field(discriminator="kind")
    rooms: tuple[int, bool]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SHORT = {"type": "string", "maxLength": 10}
TREE = record(value={"type": "integer", "minimum": 0, "maximum": 99}, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]})
SCHEMAS = [
    Home.model_json_schema(),
    record(name=SHORT, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(when={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    record(名前=SHORT | {"minLength": 2}, code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(a=SHORT, b={"type": "boolean"}, c={"const": 'a "quoted"\nline'}) | {"required": ["b"]},
    record(price={"type": "number", "exclusiveMinimum": -1.5, "maximum": 2.25}, tags={"type": "array", "items": SHORT}),
    record(step={"type": "integer", "multipleOf": 7, "minimum": -700, "maximum": 700}),
    {"type": "array", "items": {"enum": ["red", "green", 3, None, False]}, "minItems": 2, "maxItems": 6},
    {"type": "array", "prefixItems": [{"type": "boolean"}, SHORT], "items": False, "minItems": 2},
    {"allOf": [record(x={"type": "integer", "minimum": 10}), {"properties": {"x": {"maximum": 500}}}]},
    {"type": "object", "additionalProperties": {"type": ["boolean", "null"]}, "minProperties": 1, "maxProperties": 2},
    {"anyOf": [SHORT, {"type": "string", "format": "ipv4"}, record(inner=record(deep=SHORT))]},
    TREE,
]
