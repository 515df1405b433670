"""The time to the first token after an image, on any server of OpenAI's chat completions."""

import asyncio
import base64
import io
import json
from statistics import median
from typing import Any

import numpy as np
from PIL import Image
from rich.console import Console
from rich.table import Column, Table

from smidgen.contracts.config import ModelConfig
from smidgen.system.channels import LOOPBACK
from smidgen.tools.bench.server_process import MODEL_NAME, ready_server
from smidgen.tools.bench.traffic.endpoint import Endpoint, ServerFailure, excerpt, find_model

_CHATS = "/v1/chat/completions"
_IMAGES_IN_A_RUN = 5
_ROWS = {"a new image": "new_image_ms", "the same, after other text": "same_image_ms"}


def measure_own_server(config: ModelConfig, side: int, runs: int, timeout: float) -> dict[str, Any]:
    with ready_server(config.replace(strict_kernels=True)) as server:
        endpoint = Endpoint(f"http://{LOOPBACK}:{server.http_port}", timeout)
        return {"device": server.device()} | measure_server(endpoint, MODEL_NAME, side, runs)


def measure_server(endpoint: Endpoint, model_name: str | None, side: int, runs: int) -> dict[str, Any]:
    """One request at a time, each from its first byte to the end of an answer of one token."""
    name = model_name or asyncio.run(find_model(endpoint, None)).name
    photos = [_photo(side) for _ in range(1 + runs * _IMAGES_IN_A_RUN)]
    bodies = [_body(name, photo, text) for photo in photos for text in ("Look.", "See here.")]
    warm_up, _, *timed = asyncio.run(_time_each(endpoint, bodies))
    milliseconds = [each for each, _ in timed]
    return {
        "url": endpoint.url,
        "model": name,
        "side": side,
        "jpeg_bytes": len(photos[0]),
        "prompt_tokens": warm_up[1],
        "images": len(photos) - 1,
        "very_first_ms": warm_up[0],
        "new_image_ms": median(milliseconds[::2]),
        "same_image_ms": median(milliseconds[1::2]),
    }


def print_images(console: Console, report: dict[str, Any]) -> None:
    table = Table(f"{report['side']:,} by {report['side']:,} pixels", Column("first token, ms", justify="right"))
    for name, figure in _ROWS.items():
        table.add_row(name, f"{report[figure]:,.1f}")
    console.print(table)
    console.print(
        f"Medians of {report['images']} JPEGs of {report['jpeg_bytes'] / 1e3:,.0f} kB, in prompts of "
        f"{report['prompt_tokens']:,} tokens. One before them took {report['very_first_ms']:,.0f} ms."
    )


def _photo(side: int) -> bytes:
    """No server can have seen it. Smooth shapes with some grain compress about as a photo does."""
    rng = np.random.default_rng()
    shapes = Image.fromarray(rng.integers(16, 240, (32, 32, 3), np.uint8)).resize(
        (side, side), Image.Resampling.BILINEAR
    )
    grain = rng.integers(0, 16, (side, side, 1), np.uint8)
    file = io.BytesIO()
    Image.fromarray(np.asarray(shapes) + grain).save(file, "JPEG", quality=90)
    return file.getvalue()


def _body(model: str, photo: bytes, text: str) -> bytes:
    image = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(photo).decode()}"}}
    content = [{"type": "text", "text": text}, image, {"type": "text", "text": "What is in this photo?"}]
    return json.dumps({"model": model, "messages": [{"role": "user", "content": content}], "max_tokens": 1}).encode()


async def _time_each(endpoint: Endpoint, bodies: list[bytes]) -> list[tuple[float, int]]:
    """Milliseconds, and the prompt's tokens."""
    results = []
    async with endpoint.session() as session:
        for body in bodies:
            reply = await endpoint.send(session, _CHATS, body)
            try:
                tokens = int(json.loads(reply.content)["usage"]["prompt_tokens"])
            except (ValueError, LookupError, TypeError):
                raise ServerFailure(f"the reply is no chat completion: {excerpt(reply.content)}") from None
            results.append((1e3 * (reply.reads[-1][0] - reply.sent), tokens))
    return results
