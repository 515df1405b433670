"""JSON in pieces. One long call of the encoder would stop every other thread, and need all its input at once."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from pydantic_core import to_json

_ITEMS = 500


def json_pieces(value: Any) -> Iterator[bytes]:
    """An iterator stands for a long list of plain items."""
    if isinstance(value, dict):
        yield b"{"
        for index, (key, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"", to_json(key))
            yield from json_pieces(item)
        yield b"}"
    elif isinstance(value, list):
        yield b"["
        for index, item in enumerate(value):
            yield b"," if index else b""
            yield from json_pieces(item)
        yield b"]"
    elif isinstance(value, Iterator):
        yield b"["
        separator = b""
        while items := list(islice(value, _ITEMS)):
            yield separator + to_json(items, inf_nan_mode="null")[1:-1]
            separator = b","
        yield b"]"
    else:
        yield to_json(value, inf_nan_mode="null")
