"""A request's prompt, tokenized, truncated and checked against the model."""

import asyncio
from collections.abc import Callable, Collection

from smidgen.contracts.messages import Ready
from smidgen.contracts.request import Request, WithDefaultLength
from smidgen.contracts.sampling import SamplingParams
from smidgen.engine.text.tokenizer import Tokenizer
from smidgen.errors import InvalidRequest

_INLINE_CHARACTERS = 1000  # a longer prompt is tokenized on a thread; for a shorter one the hop would cost more
CHARACTERS_PER_TOKEN = 16  # more than ordinary text has

Encode = Callable[[str], list[int]]


async def prompt_ids(request: Request, tokenizer: Tokenizer, info: Ready, most: int | None) -> list[int]:
    source = request.source()
    sampling = request.sampling
    if not source:
        raise InvalidRequest("the prompt is empty")
    kept = _kept_tokens(sampling, info.max_context, most)
    encode = tokenizer.encode_chat if request.is_chat else tokenizer.encode
    if isinstance(source, list):
        ids = source
    elif len(source) <= _INLINE_CHARACTERS:
        ids = encode(source)
    elif kept and kept < info.max_context:
        encode_part = _encode_start if sampling.truncation_side == "right" else _encode_end
        ids = await asyncio.to_thread(encode_part, encode, source, kept)
    else:
        ids = await asyncio.to_thread(_encode_long, encode, source, info.max_context)
    if kept and sampling.truncation_side == "right":
        ids = ids[:kept]
    elif kept and len(ids) > kept:
        bos = tokenizer.bos if kept > 1 and ids[:1] == tokenizer.bos else []
        ids = bos + ids[len(bos) - kept :]
    if most and len(ids) > most:
        raise InvalidRequest(f"the prompt has {len(ids)} tokens, and max_prompt_tokens is {most}")
    answer_length(len(ids), sampling, info.max_context)
    for field, each in (
        ("the prompt", ids),
        ("logit_bias", sampling.logit_bias),
        ("allowed_token_ids", sampling.allowed_token_ids),
        ("stop_token_ids", sampling.stop_token_ids),
    ):
        check_ids(field, each, info.vocab_size)
    return ids


def answer_length(prompt_length: int, sampling: SamplingParams, context: int) -> int:
    """The most tokens that the answer may have."""
    room = context - prompt_length
    if prompt_length == 0:
        raise InvalidRequest("the prompt is empty once it is tokenized")
    if room < 1:
        raise InvalidRequest(
            f"the prompt has {prompt_length} tokens, which leaves no room for an answer: max_context is {context}"
        )
    # The default of max_tokens shrinks to fit; a number that the caller chose does not.
    is_chosen = "max_tokens" in sampling.model_fields_set and not isinstance(sampling, WithDefaultLength)
    for key in ("max_tokens", "min_tokens") if is_chosen else ("min_tokens",):
        wanted = getattr(sampling, key) or 0
        if wanted > room:
            raise InvalidRequest(
                f"{key} must be at most {room}, not {wanted}: "
                f"the prompt has {prompt_length} tokens and max_context is {context}"
            )
    return min(sampling.max_tokens or room, room)


def _kept_tokens(sampling: SamplingParams, context: int, most: int | None) -> int | None:
    if sampling.truncate_prompt_tokens == -1:
        for_answer = 1 if isinstance(sampling, WithDefaultLength) else sampling.max_tokens or 1
        return min(max(context - for_answer, 1), most or context)
    return sampling.truncate_prompt_tokens


def _encode_long(encode: Encode, text: str, context: int) -> list[int]:
    """Tokenizing takes over 100 bytes a character, so a prompt far beyond the context is refused by its start."""
    length = max(CHARACTERS_PER_TOKEN * context, _INLINE_CHARACTERS)
    ids = encode(text[:length])
    while len(ids) <= 2 * context and length < len(text):
        length *= 2
        ids = encode(text[:length])
    if length < len(text):
        raise InvalidRequest(f"the prompt has over {2 * context} tokens, and max_context is {context}")
    return ids


def _encode_start(encode: Encode, text: str, count: int) -> list[int]:
    """Likewise, only so much of its start that the cut cannot touch the first `count` tokens."""
    length = max(CHARACTERS_PER_TOKEN * count, _INLINE_CHARACTERS)
    ids = encode(text[:length])
    while len(ids) <= 2 * count + 100 and length < len(text):
        length *= 2
        ids = encode(text[:length])
    return ids


def _encode_end(encode: Encode, text: str, count: int) -> list[int]:
    """Likewise, only so much of its end that the cut cannot touch the last `count` tokens."""
    length = max(CHARACTERS_PER_TOKEN * count, _INLINE_CHARACTERS)
    ids = encode(text[-length:])
    while len(ids) <= 2 * count + 100 and length < len(text):
        length *= 2
        ids = encode(text[-length:])
    first = encode(text[:_INLINE_CHARACTERS])[:1] if length < len(text) else []  # it is kept if it is BOS
    return first + ids


def check_ids(field: str, ids: Collection[int], size: int) -> None:
    for token_id in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token_id < size:
            raise InvalidRequest(f"{field} has the token id {token_id}; this model's ids are 0 to {size - 1}")
