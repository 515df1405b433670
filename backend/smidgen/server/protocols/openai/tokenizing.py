"""vLLM's POST /tokenize and /detokenize."""

import functools
from typing import Any

from pydantic import Field
from starlette.requests import Request

from smidgen.engine.text.prompts import check_ids
from smidgen.errors import InvalidRequest
from smidgen.server.chat import answering
from smidgen.server.chat.request import ChatRequest
from smidgen.server.choices import MAX_PROMPT_IDS
from smidgen.server.dataplane import DataPlane
from smidgen.server.protocols.openai.models import receiving
from smidgen.server.protocols.openai.settings import Options
from smidgen.server.transport.http_endpoint import Handler, Json, parse_body
from smidgen.server.transport.settings import json_object
from smidgen.server.transport.writing import written


class _Tokenize(Options):
    model: str | None = None
    prompt: str | None = None
    messages: list[Json] | None = Field(default=None, min_length=1, fail_fast=True)
    add_special_tokens: bool | None = None  # by default for a prompt, and never for a chat
    return_token_strs: bool = False
    tools: Any = None
    chat_template: None = None  # a request may not bring its own
    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class _Detokenize(Options):
    model: str | None = None
    tokens: list[int] = Field(max_length=MAX_PROMPT_IDS, fail_fast=True)


async def tokenize(dataplane: DataPlane, http: Request, fields: Json) -> Json:
    """TGI's route of the same name passes on the bodies that are meant for this."""
    async with receiving(dataplane, http, fields.get("model")) as target:
        body = parse_body(_Tokenize, fields)
        engine = target.predictor.engine
        tokenizer = engine.tokenizer
        if body.prompt is not None and body.messages is None:
            encode = functools.partial(tokenizer.encode, add_special_tokens=body.add_special_tokens is not False)
            ids = await answering.tokens_of(body.prompt, encode)
        else:
            ids = await answering.tokens_of_chat(_chat(body), target)
    names = map(tokenizer.token_name, ids) if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": engine.info.max_context, "tokens": ids, "token_strs": names}


def detokenize(dataplane: DataPlane) -> Handler:
    async def handle(http: Request, raw: bytes) -> Json:
        fields = json_object(raw, "the body")
        async with receiving(dataplane, http, fields.get("model")) as target:
            ids = parse_body(_Detokenize, fields).tokens
            engine = target.predictor.engine
            check_ids("tokens", ids, engine.info.vocab_size)
        return {"prompt": await written(lambda: engine.tokenizer.decode_whole(ids), len(ids))}

    return handle


def _chat(body: _Tokenize) -> ChatRequest:
    if body.messages is None or body.prompt is not None:
        raise InvalidRequest("the body must have exactly one of prompt and messages")
    if body.add_special_tokens:
        raise InvalidRequest("add_special_tokens is not supported with messages: the template writes them")
    return ChatRequest(
        messages=body.messages,
        tools=body.tools,
        template_variables=body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
    )
