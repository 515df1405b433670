"""POST rerank, as Cohere, Jina and vLLM have it."""

import reprlib
from typing import Any, ClassVar

import numpy as np
from pydantic import Field
from starlette.requests import Request as HttpRequest

from smidgen.errors import InvalidRequest
from smidgen.server.dataplane import DataPlane
from smidgen.server.protocols.openai.models import receiving
from smidgen.server.protocols.openai.pooling.call import PoolingBody, PoolingCall
from smidgen.server.transport.http_endpoint import Handler, Json, parse_body
from smidgen.server.transport.settings import json_object


class _Body(PoolingBody):
    task: ClassVar = "rerank"
    unsupported: ClassVar = {
        "max_chunks_per_doc": (1,),
        "max_tokens_per_query": (0,),
        "rank_fields": (["text"],),
        "relevant_spans": (False,),
        "top_k": (),
    }

    query: str = Field(min_length=1)
    documents: Any
    top_n: int = Field(default=0, ge=0)  # 0: all
    return_documents: bool = True


def rerank(dataplane: DataPlane) -> Handler:
    async def handle(http: HttpRequest, raw: bytes) -> Json:
        fields = json_object(raw, "the body")
        async with receiving(dataplane, http, fields.get("model")) as target:
            target.predictor.engine.check_task("rerank")
            body = parse_body(_Body, fields)
            documents = _texts(body.documents)
            call = PoolingCall(dataplane, target, http, body)
            call.settings["query"] = body.query
            requests = call.requests("documents", documents) if documents else None  # a search may find nothing
        results = await call.run(requests) if requests else []
        scores = [float(np.asarray(result.pooled).item()) for result in results]
        best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: body.top_n or None]
        ranked: list[Json] = [{"index": index, "relevance_score": scores[index]} for index in best]
        for entry in ranked if body.return_documents else ():
            entry["document"] = {"text": documents[entry["index"]]}
        return call.envelope("rerank", results) | {"results": ranked}

    return handle


def _texts(documents: Any) -> list[str]:
    if not isinstance(documents, list):
        documents = [documents]
    texts: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in documents]
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            given = reprlib.repr(documents[index])
            raise InvalidRequest(f"documents.{index} must be a text, or an object with one as `text`, not {given}")
    return texts
