"""What these routes share: the fields of a body, the running of its texts, and the envelope of the reply."""

import json
import time
from typing import Any, ClassVar

from pydantic import ConfigDict, Field
from starlette.requests import Request as HttpRequest

from smidgen.contracts.pooling.params import SHARED_SETTINGS, PoolingParams
from smidgen.contracts.pooling.spec import PoolingTask
from smidgen.contracts.request import Delta
from smidgen.engine.pooling.calls import Requests, check_count, requests_of
from smidgen.errors import InvalidRequest
from smidgen.server import pooling
from smidgen.server.dataplane import DataPlane, ResolvedModel
from smidgen.server.protocols.openai.models import naming_a_wrong_model
from smidgen.server.protocols.openai.settings import Fields
from smidgen.server.transport import request_ids
from smidgen.server.transport.http_endpoint import Json
from smidgen.server.transport.settings import MAX_ID_LENGTH, with_adapter
from smidgen.server.unknown_fields import ignore_unknown

_SETTINGS = {*SHARED_SETTINGS, *PoolingParams.model_fields} - {"task"}
# Other servers' fields that would change the result, each with the values at which it changes nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_special_tokens": (True,),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "messages": (),
    "normalize": (),
    "padding": ("do_not_pad",),
    "prompt": (),
    "task": (),
    "truncate": (False, "NONE"),
    "truncation": (False,),
}


class PoolingBody(Fields):
    model_config = ConfigDict(extra="allow")  # the settings

    task: ClassVar[PoolingTask]
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}  # beside those of all these routes

    model: str | None = None
    user: str | None = None
    request_id: str | None = Field(default=None, max_length=MAX_ID_LENGTH)

    def settings(self, adapter: str | None) -> Json:
        """`adapter` is the one that was named as the model."""
        given = self.model_extra or {}
        unsupported = _UNSUPPORTED | self.unsupported
        ignore_unknown(given, {*type(self).model_fields, *unsupported, *_SETTINGS})
        for key, neutral in unsupported.items():
            if key in given and given[key] not in neutral:
                other_than = f" other than {' or '.join(map(json.dumps, neutral))}" if neutral else ""
                raise InvalidRequest(f"{key}{other_than} is not supported")
        return with_adapter({key: value for key, value in given.items() if key in _SETTINGS}, adapter)


class PoolingCall:
    def __init__(self, dataplane: DataPlane, target: ResolvedModel, http: HttpRequest, body: PoolingBody) -> None:
        self._dataplane = dataplane
        self._target = target
        self._task = body.task
        self._headers = dict(http.headers)
        self._id = request_ids.name_request(http.headers.get(request_ids.HEADER), body.request_id)
        self.settings = body.settings(target.adapter)

    def requests(self, name: str, texts: Any) -> Requests:
        check_count(name, texts)
        return requests_of(self._task, texts, self.settings, name=name)

    async def run(self, requests: Requests) -> list[Delta]:
        with naming_a_wrong_model(self._dataplane, self._target):
            return await pooling.pooled(self._dataplane, self._target.predictor, requests, self._headers)

    def envelope(self, id_prefix: str, results: list[Delta]) -> Json:
        tokens = sum(result.num_prompt_tokens for result in results)
        return {
            "id": f"{id_prefix}-{self._id}",
            "object": "list",
            "created": int(time.time()),
            "model": self.settings.get("lora_name") or self._target.name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
