"""POST embeddings."""

import base64
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import numpy as np
import orjson
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from smidgen.contracts.request import Delta
from smidgen.engine import Engine
from smidgen.engine.pooling.calls import check_count, listed
from smidgen.errors import InvalidRequest
from smidgen.server.dataplane import DataPlane
from smidgen.server.protocols.openai.models import receiving
from smidgen.server.protocols.openai.pooling.call import PoolingBody, PoolingCall
from smidgen.server.protocols.openai.pooling.token_ids import Whose, as_the_model_takes
from smidgen.server.transport.http_endpoint import BlockResponse, Handler, Json, parse_body
from smidgen.server.transport.settings import json_object, merge_settings
from smidgen.server.transport.writing import in_blocks, json_bytes, on_thread

# Clients of Cohere, Voyage and NVIDIA say what a text is for. Checkpoints have these names for its prompt.
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
_PROMPTS_BY_TYPE = {
    **dict.fromkeys(("query", "search_query"), ("query",)),
    **dict.fromkeys(("document", "passage", "search_document"), _DOCUMENT_PROMPTS),
}


class _Body(PoolingBody):
    task: ClassVar = "embed"
    unsupported: ClassVar = {
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "output_dimension": (),
        "output_dtype": ("float",),
    }

    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    input_type: str | None = None
    tokenizer: Whose = "auto"


def embeddings(dataplane: DataPlane) -> Handler:
    async def handle(http: HttpRequest, raw: bytes) -> Response:
        fields = json_object(raw, "the body")
        async with receiving(dataplane, http, fields.get("model")) as target:
            engine = target.predictor.engine
            engine.check_task("embed")
            body = parse_body(_Body, fields)
            call = PoolingCall(dataplane, target, http, body)
            call.settings = merge_settings(call.settings, _prompt_of_type(body.input_type, engine))
            requests = call.requests("input", await _texts(body, engine))
        results = await call.run(requests)
        pieces = _reply(call.envelope("embd", results), results, body.encoding_format)
        return BlockResponse(await in_blocks(pieces), "application/json")

    return handle


async def _texts(body: _Body, engine: Engine) -> Any:
    check_count("input", body.input)
    texts, is_single = listed(body.input, "input")
    if all(isinstance(text, str) for text in texts):
        return body.input
    texts = await on_thread(lambda: as_the_model_takes(texts, engine.tokenizer, body.tokenizer))
    return texts[0] if is_single else texts


def _prompt_of_type(input_type: str | None, engine: Engine) -> Json:
    """A model may have no prompt for it, as most have none for a document."""
    if input_type is None:
        return {}
    assert engine.pooling
    prompts = engine.pooling.form.prompts
    if input_type not in _PROMPTS_BY_TYPE and input_type not in prompts:
        raise InvalidRequest(f"input_type must be query or document, not {input_type!r:.100}")
    names = [name for name in (input_type, *_PROMPTS_BY_TYPE.get(input_type, ())) if name in prompts]
    return {"prompt_name": names[0]} if names else {}


def _reply(envelope: Json, results: list[Delta], encoding: str) -> Iterator[bytes]:
    """orjson writes a float32 array without a Python float for each value, and in half as many digits."""
    yield json_bytes(envelope)[:-1] + b',"data":['
    for index, result in enumerate(results):
        vector = np.ascontiguousarray(result.pooled, "<f4")
        embedding = base64.b64encode(vector.tobytes()).decode() if encoding == "base64" else vector
        entry = {"object": "embedding", "index": index, "embedding": embedding}
        yield b"," * bool(index) + orjson.dumps(entry, option=orjson.OPT_SERIALIZE_NUMPY)
    yield b"]}"
