"""A chat's images. Its template is shown only where they stand, and prints a placeholder for each."""

import reprlib

from smidgen.engine.text.tokenizer import Tokenizer
from smidgen.errors import InvalidRequest
from smidgen.server.chat.content_shapes import Content, prints_images
from smidgen.server.transport.http_endpoint import Json

TEXT_AND_IMAGES = "only text and images are served, and no audio, video or documents"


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


def where_printed(messages: list[Json], tokenizer: Tokenizer, has_tools: bool, no_images: str | None) -> list[Json]:
    """Many templates print no image in a tool's result. Those then follow the results, in a message of the user."""
    printed: dict[str, bool] = {}  # by role
    shown: list[Json] = []
    moved: list[Json] = []
    for place, message in enumerate(messages):
        role = message["role"]
        images = parts_of(message["content"])
        if images and no_images:
            raise InvalidRequest(f"messages.{place} has an image, but {no_images}")
        if images and role not in printed:
            printed[role] = prints_images(tokenizer, has_tools, role)
        if images and not printed[role]:
            if role != "tool" or not prints_images(tokenizer, has_tools, "user"):
                raise InvalidRequest(f"messages.{place}: this model's chat template takes no image from the {role}")
            moved += images
            message = message | {"content": [part for part in message["content"] if part["type"] != "image"] or ""}
        elif moved and role == "user":  # the roles may have to alternate
            content = message["content"]
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
            message = message | {"content": moved + parts}
            moved = []
        elif moved and role != "tool":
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
