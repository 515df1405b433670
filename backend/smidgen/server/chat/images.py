"""A chat's images. Its template is shown only where they stand, and prints a placeholder for each."""

import reprlib
from collections.abc import Callable

from smidgen.engine.text.tokenizer import Tokenizer
from smidgen.errors import InvalidRequest
from smidgen.server.chat.content_shapes import Content, prints_images
from smidgen.server.transport.http_endpoint import Json

TEXT_AND_IMAGES = "only text and images are served, and no audio, video or documents"
_PROBED_ROLES = ("system", "developer", "assistant")  # a tool's images can be moved, and other roles are like the user


def part_from(given: Json, where: str) -> Json:
    """Of OpenAI's image_url part. Its `detail` is passed over, as the model has one rule for sizes."""
    url = given.get("image_url")
    if isinstance(url, dict):
        url = url.get("url")
    if not isinstance(url, str):
        raise InvalidRequest(f"{where}.image_url.url must be a string, not {reprlib.repr(url)}")
    return {"type": "image", "source": url}


def parts_of(content: Content) -> list[Json]:
    return [] if isinstance(content, str) else [part for part in content if part["type"] == "image"]


def check_printed(messages: list[Json], tokenizer: Tokenizer, has_tools: bool, no_images: str | None) -> None:
    """`no_images` says why the model takes none."""
    for place, message in enumerate(messages):
        if not parts_of(message["content"]):
            continue
        if no_images:
            raise InvalidRequest(f"messages.{place}.content must have no image: {no_images}")
        role = message["role"]
        if not prints_images(tokenizer, has_tools, role if role in _PROBED_ROLES else "user"):
            raise InvalidRequest(f"messages.{place}: this model's chat template takes no image from the {role}")


def after_results(messages: list[Json], without_images: Callable[[Json], Json]) -> list[Json]:
    """For a template that prints no image in a tool's result. They follow the results, in a message of the user."""
    shown: list[Json] = []
    moved: list[Json] = []
    for message in messages:
        content = message["content"]
        if message["role"] == "tool":
            moved += parts_of(content)
            shown.append(without_images(message) if parts_of(content) else message)
            continue
        if moved and message["role"] == "user":  # the roles may have to alternate
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
            message = message | {"content": moved + parts}
        elif moved:
            shown.append({"role": "user", "content": moved})
        moved = []
        shown.append(message)
    return [*shown, {"role": "user", "content": moved}] if moved else shown


def taken_out(messages: list[Json]) -> tuple[list[Json], list[str]]:
    """The messages with a number in place of each image's source, which may have megabytes; and the sources."""
    sources: list[str] = []

    def numbered(part: Json) -> Json:
        if part["type"] != "image":
            return part
        sources.append(part["source"])
        return {"type": "image", "number": len(sources) - 1}

    shown = [
        message | {"content": list(map(numbered, message["content"]))} if parts_of(message["content"]) else message
        for message in messages
    ]
    return shown, sources


def in_order(sources: list[str], history: list[Json]) -> list[str]:
    numbers = [part["number"] for message in history for part in parts_of(message["content"])]
    if sorted(numbers) != list(range(len(sources))):
        raise InvalidRequest("this model's chat template would leave out an image, so the model would never see it")
    return [sources[number] for number in numbers]
