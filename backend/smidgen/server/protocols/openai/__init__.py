"""OpenAI's API, with vLLM's additions to it."""

from starlette.requests import Request
from starlette.routing import Route

from smidgen.server.dataplane import DataPlane
from smidgen.server.protocols.openai.adapters import load_adapter, unload_adapter
from smidgen.server.protocols.openai.chats import chat
from smidgen.server.protocols.openai.errors import openai_error
from smidgen.server.protocols.openai.models import describe_model, list_models
from smidgen.server.protocols.openai.pooling import classify, embeddings, rerank
from smidgen.server.protocols.openai.responses import create_response
from smidgen.server.protocols.openai.text_completions import completions
from smidgen.server.protocols.openai.tokenizing import detokenize, tokenize
from smidgen.server.status import NotFound
from smidgen.server.transport.http_endpoint import Endpoint, Json

__all__ = ["chat", "completions", "openai_error", "routes", "tokenize"]

_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]


def routes(dataplane: DataPlane) -> list[Route]:
    """They take every path under /v1, so any other protocol's must come before them."""
    endpoints = [
        ("POST", "/load_lora_adapter", load_adapter(dataplane)),
        ("POST", "/unload_lora_adapter", unload_adapter(dataplane)),
        ("GET", "/models", list_models(dataplane)),
        ("GET", "/models/", list_models(dataplane)),
        ("POST", "/completions", completions(dataplane)),
        ("POST", "/chat/completions", chat(dataplane)),
        ("POST", "/embeddings", embeddings(dataplane)),
        ("POST", "/rerank", rerank(dataplane)),
    ]
    served = [
        Route(prefix + path, Endpoint(handler, openai_error), methods=[method])
        for prefix in ("/v1", "/openai/v1")
        for method, path, handler in endpoints
    ]
    respond = Endpoint(create_response(dataplane), openai_error, names_events=True)
    served += [Route(prefix + "/responses", respond, methods=["POST"]) for prefix in ("/v1", "/openai/v1")]
    describe = describe_model(dataplane)
    served += [
        Route("/detokenize", Endpoint(detokenize(dataplane), openai_error), methods=["POST"]),
        Route("/classify", Endpoint(classify(dataplane), openai_error), methods=["POST"]),
        *(
            Route(path, Endpoint(rerank(dataplane), openai_error), methods=["POST"])
            for path in ("/rerank", "/v2/rerank")
        ),
        # This one is KServe's V1 too, whose callers read `error` as a string.
        Route("/v1/models/{name:path}", Endpoint(describe), methods=["GET"]),
        Route("/openai/v1/models/{name:path}", Endpoint(describe, openai_error), methods=["GET"]),
    ]
    others = Endpoint(_refuse, openai_error)
    return served + [Route(prefix + "/{rest:path}", others, methods=_METHODS) for prefix in ("/v1", "/openai")]


async def _refuse(request: Request, body: bytes) -> Json:
    raise NotFound(  # not a 501, which OpenAI's clients would try again
        f"{request.method} {request.scope['path']:.200} is not served; of OpenAI's API, this server has "
        "GET models, and POST completions, chat/completions, responses, embeddings and rerank, "
        "under /v1 and /openai/v1"
    )
