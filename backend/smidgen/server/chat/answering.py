"""What a chat API calls: it prepares a ChatRequest, and then counts its tokens or runs it for its ChatEvents."""

import asyncio
import functools
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

from smidgen.contracts.request import Delta
from smidgen.engine.text.prompts import Encode
from smidgen.errors import InvalidRequest
from smidgen.server import choices
from smidgen.server.chat import preparing, rendering
from smidgen.server.chat.events import ChatEvent
from smidgen.server.chat.preparing import PreparedChat
from smidgen.server.chat.request import ChatRequest
from smidgen.server.dataplane import DataPlane, ResolvedModel
from smidgen.server.predictor import Headers
from smidgen.server.transport.writing import written

MAX_COUNTED_CHARACTERS = 4 * 2**20

_counting = ThreadPoolExecutor(1, "smidgen-counting")  # tokenizing takes over 100 bytes a character


async def prepare(chat: ChatRequest, target: ResolvedModel) -> PreparedChat:
    engine = target.predictor.engine
    engine.check_task("generate")  # before its template is blamed
    work = functools.partial(
        preparing.prepare, chat, engine.tokenizer, engine.config, target.adapter, engine.images.refusal
    )
    return await rendering.on_thread(work, chat.messages)


async def count_tokens(chat: ChatRequest, target: ResolvedModel) -> int:
    """Of its prompt, before any hook. They may be more than the model's context."""
    return len(await tokens_of_chat(chat, target))


async def tokens_of_chat(chat: ChatRequest, target: ResolvedModel) -> list[int]:
    engine = target.predictor.engine
    request = (await prepare(chat, target)).request
    tokenize = functools.partial(tokens_of, encode=engine.tokenizer.encode_chat)
    if request.images:
        return await engine.images.counted(request, tokenize, engine.info.max_context)
    return await tokenize(request.prompt or "")


async def tokens_of(text: str, encode: Encode) -> list[int]:
    """For a text that no context bounds."""
    if len(text) > MAX_COUNTED_CHARACTERS:
        raise InvalidRequest(f"a prompt to count may have at most {MAX_COUNTED_CHARACTERS} characters, not {len(text)}")
    return await asyncio.get_running_loop().run_in_executor(_counting, encode, text)


async def events(
    dataplane: DataPlane, target: ResolvedModel, chat: PreparedChat, headers: Headers, stream: bool
) -> AsyncGenerator[list[ChatEvent], None]:
    """A list for each Delta, so just one unless `stream` is set. A refusal comes before the first."""
    reader = chat.reader()
    read = reader.read if stream else reader.read_last
    async with aclosing(choices.answer_all(dataplane, target.predictor, [chat.request], headers, stream)) as deltas:
        async for _, delta in deltas:
            yield await written(functools.partial(read, delta), len(delta.token_ids))
    if not reader.has_finished:
        yield reader.read_last(Delta())
