"""A pooling request's tokens, checked against the model. A text is cut only where the request says so."""

import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor

from smidgen.contracts.config import ModelConfig
from smidgen.contracts.messages import Ready
from smidgen.contracts.pooling.params import SHARED_SETTINGS, PoolingParams
from smidgen.contracts.pooling.spec import Pooling, ScoreHead
from smidgen.contracts.request import Request
from smidgen.engine.pooling.forms import PromptForm
from smidgen.engine.text.prompts import CHARACTERS_PER_TOKEN, check_ids
from smidgen.engine.text.tokenizer import Tokenizer
from smidgen.errors import InvalidRequest

_INLINE_CHARACTERS = 256  # a call has many texts, so all but the shortest are tokenized on threads
_SPARE_TOKENS = 100  # so far from where a text was cut, its tokens are as they would have been

# Their own, so that a chat's prompt does not wait behind a thousand documents.
_threads = ThreadPoolExecutor(4, "smidgen-texts")


class PoolingInputs:
    def __init__(self, pooling: Pooling, tokenizer: Tokenizer, config: ModelConfig) -> None:
        self._form = PromptForm(pooling, tokenizer, config)
        self._tokenizer = tokenizer
        self._max_prompt_tokens = config.max_prompt_tokens
        self._pad_id = pooling.head.pad_id if isinstance(pooling.head, ScoreHead) else None

    async def ids(self, request: Request, info: Ready) -> list[int]:
        params = request.pooling
        assert params
        source = request.source()
        _check_settings(request, params)
        most = min(info.max_context, self._max_prompt_tokens or info.max_context)
        limit = f"max_context is {most}" if most == info.max_context else f"max_prompt_tokens is {most}"
        kept = most if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens
        if isinstance(source, list):
            ids = self._cut_ids(source, params, kept)
        else:
            encode = functools.partial(self._encode, source, params, kept=kept, most=most, limit=limit)
            is_short = len(source) + len(params.query or "") + len(params.instruction or "") <= _INLINE_CHARACTERS
            ids = encode() if is_short else await asyncio.get_running_loop().run_in_executor(_threads, encode)
        if not ids:
            raise InvalidRequest("the text is empty")
        if len(ids) > most:
            raise _too_long(len(ids), limit)
        check_ids("the text", ids, info.vocab_size)
        return self._without_padding(ids)

    def pooled_from(self, request: Request) -> int:
        """For a request that has its ids. At least the last of them is pooled."""
        assert request.pooling and request.prompt_ids
        first = 0 if request.prompt is None else self._form.pooled_from(request.pooling)
        return min(first, len(request.prompt_ids) - 1)

    def _encode(self, text: str, params: PoolingParams, *, kept: int | None, most: int, limit: str) -> list[int]:
        """Tokenizing takes over 100 bytes a character, so little of what cannot fit is read."""
        for name, part in (("query", params.query), ("instruction", params.instruction)):
            if part and self._enough_of(part, most, "right") != part:
                raise InvalidRequest(f"{name} has over {2 * most} tokens, and {limit}")
        enough = self._enough_of(text, most, params.truncation_side)
        if enough != text and min(kept or 2 * most, params.max_tokens_per_doc or 2 * most) > most:
            raise _too_long(f"over {2 * most}", limit)
        ids = self._form.ids(enough, params)
        if not params.max_tokens_per_doc and len(ids) <= (kept or len(ids)):
            return ids
        return _cut(ids, self._form.ids("", params), params, kept)

    def _cut_ids(self, ids: list[int], params: PoolingParams, kept: int | None) -> list[int]:
        if len(ids) <= (kept or len(ids)):
            return ids
        return _cut(ids, self._tokenizer.encode_whole(""), params, kept)

    def _enough_of(self, text: str, tokens: int, cut_side: str) -> str:
        """The text, or a part with well over so many tokens."""
        length = CHARACTERS_PER_TOKEN * tokens
        while length < len(text):
            part = text[:length] if cut_side == "right" else text[-length:]
            if len(self._tokenizer.encode(part, add_special_tokens=False)) > 2 * tokens + _SPARE_TOKENS:
                return part
            length *= 2
        return text

    def _without_padding(self, ids: list[int]) -> list[int]:
        end = len(ids)
        while end > 1 and ids[end - 1] == self._pad_id:
            end -= 1
        return ids if end == len(ids) else ids[:end]


def _check_settings(request: Request, params: PoolingParams) -> None:
    sampling = request.sampling
    for name in sampling.model_fields_set.difference(SHARED_SETTINGS):
        if getattr(sampling, name) != type(sampling).model_fields[name].default:
            raise InvalidRequest(f"{name} is not supported with the task {params.task}: it is a sampling setting")
    if request.prompt is None:
        for name in ("prompt_name", "query", "instruction", "max_tokens_per_doc"):
            if getattr(params, name) is not None:
                raise InvalidRequest(f"{name} is not supported with token ids, which are the whole prompt")
    elif params.task == "rerank" and not params.query:
        raise InvalidRequest("query must be a text that is not empty")


def _too_long(count: int | str, limit: str) -> InvalidRequest:
    return InvalidRequest(
        f"the text makes a prompt of {count} tokens, and {limit}: split it, or let truncate_prompt_tokens: -1 cut it"
    )


def _cut(ids: list[int], without_text: list[int], params: PoolingParams, kept: int | None) -> list[int]:
    """Only the text loses tokens. The model needs what stands around it, which an empty text has too."""
    start = _common_length(ids, without_text)
    end = len(ids) - _common_length(ids[start:][::-1], without_text[start:][::-1])
    around = len(ids) - (end - start)
    if kept and kept <= around:
        raise InvalidRequest(
            f"truncate_prompt_tokens leaves {kept} tokens, but the prompt has {around} beside the text to be cut"
        )
    count = min(end - start, params.max_tokens_per_doc or len(ids), (kept or len(ids)) - around)
    if params.truncation_side == "right":
        return ids[: start + count] + ids[end:]
    return ids[:start] + ids[end - count :]


def _common_length(first: list[int], second: list[int]) -> int:
    differing = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))
