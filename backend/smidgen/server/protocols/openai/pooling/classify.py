"""vLLM's POST /classify."""

from typing import Any, ClassVar

import numpy as np
from starlette.requests import Request as HttpRequest

from smidgen.contracts.pooling.spec import ScoreHead
from smidgen.server.dataplane import DataPlane
from smidgen.server.protocols.openai.models import receiving
from smidgen.server.protocols.openai.pooling.call import PoolingBody, PoolingCall
from smidgen.server.transport.http_endpoint import Handler, Json, parse_body
from smidgen.server.transport.settings import json_object


class _Body(PoolingBody):
    task: ClassVar = "classify"

    input: Any


def classify(dataplane: DataPlane) -> Handler:
    async def handle(http: HttpRequest, raw: bytes) -> Json:
        fields = json_object(raw, "the body")
        async with receiving(dataplane, http, fields.get("model")) as target:
            engine = target.predictor.engine
            engine.check_task("classify")
            body = parse_body(_Body, fields)
            call = PoolingCall(dataplane, target, http, body)
            requests = call.requests("input", body.input)
        results = await call.run(requests)
        head = engine.pooling and engine.pooling.head
        labels = head.labels if isinstance(head, ScoreHead) else (None,)
        entries = (_entry(index, np.asarray(result.pooled), labels) for index, result in enumerate(results))
        return call.envelope("classify", results) | {"data": entries}

    return handle


def _entry(index: int, probabilities: np.ndarray, labels: tuple[str | None, ...]) -> Json:
    label = labels[int(probabilities.argmax())]
    return {"index": index, "label": label, "probs": probabilities.tolist(), "num_classes": len(probabilities)}
