"""Whose token ids an embedding's input has: the model's own, or OpenAI's, which LangChain sends for any model.

Nearly all of OpenAI's are ids of the model too, and read as such they would give a vector of nonsense. So ids count as
a tokenizer's only if they are just what it gives for some text.
"""

import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any, Literal

from smidgen.engine.text.tokenizer import Tokenizer
from smidgen.errors import InvalidRequest

Whose = Literal["auto", "model", "cl100k_base"]

_ORDINARY_IDS = 100256  # of cl100k_base
# tiktoken's name for that vocabulary in its cache, and its checksum.
_CACHED_NAME = "9b5ad71b2ce5302211f9c61530b329a4922fc6a4"
_SHA256 = "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7"
_SAMPLE_TEXTS = 8
_SAMPLE_IDS = 2**16
_SEND_TEXT = "Send text, which LangChain's OpenAIEmbeddings does with check_embedding_ctx_length=False"
_NO_VOCABULARY = (
    "this server lacks the vocabulary of cl100k_base, which it reads from tiktoken's cache (TIKTOKEN_CACHE_DIR)"
)

_cl100k: Any = None


def as_the_model_takes(texts: list[Any], tokenizer: Tokenizer, whose: Whose) -> list[Any]:
    """OpenAI's ids become the text that they stand for."""
    of_ids = [ids for ids in texts if isinstance(ids, list)]
    if whose == "auto":
        whose = _whose(of_ids, tokenizer)
    if whose == "model":
        return texts
    if (encoding := _openais_tokenizer()) is None:
        raise InvalidRequest(f"tokenizer: {_NO_VOCABULARY}. {_SEND_TEXT}")
    try:
        return [encoding.decode(each) if isinstance(each, list) else each for each in texts]
    except (KeyError, OverflowError):
        raise InvalidRequest("input has token ids that cl100k_base lacks") from None


def _whose(texts: list[list[int]], tokenizer: Tokenizer) -> Whose:
    """One call's are all of one tokenizer, so a few show which."""
    sample = [ids for ids in texts if 0 < len(ids) <= _SAMPLE_IDS][:_SAMPLE_TEXTS]
    if not sample or min(map(min, sample)) < 0:
        return "model"  # which will refuse them
    may_be_openais = max(map(max, sample)) < _ORDINARY_IDS
    are_own = all(_is_own(ids, tokenizer, is_sure=not may_be_openais) for ids in sample)
    encoding = _openais_tokenizer() if may_be_openais else None
    # LangChain cuts a long text anywhere, also within a character.
    are_openais = encoding is not None and any(encoding.encode_ordinary(encoding.decode(ids)) == ids for ids in sample)
    if are_own != are_openais:
        return "model" if are_own else "cl100k_base"
    if are_own:
        cause = "could be the model's or those of OpenAI's cl100k_base"
    else:
        cause = "are not what the model's tokenizer gives for a text, with its special tokens"
        cause += f". They may be OpenAI's, but {_NO_VOCABULARY}" if may_be_openais and not encoding else ""
    raise InvalidRequest(
        f'input has token ids that {cause}. {_SEND_TEXT}; or, if they are its own, add "tokenizer": "model"'
    )


def _is_own(ids: list[int], tokenizer: Tokenizer, *, is_sure: bool) -> bool:
    """Where they are surely not OpenAI's, they need only the tokens that the model expects around a text."""
    around = tokenizer.encode_whole("")
    for before in range(len(around) + 1):
        end = len(ids) - len(around) + before
        if end >= before and ids[:before] + ids[end:] == around:
            return is_sure or tokenizer.encode_whole(tokenizer.decode_whole(ids[before:end])) == ids
    return False


def _openais_tokenizer() -> Any:
    """None unless its vocabulary is at hand. tiktoken would download it, and no request may make the server do that."""
    global _cl100k
    if _cl100k is None and _is_cached():
        import tiktoken

        _cl100k = tiktoken.get_encoding("cl100k_base")
    return _cl100k


def _is_cached() -> bool:
    default = os.environ.get("DATA_GYM_CACHE_DIR", os.path.join(tempfile.gettempdir(), "data-gym-cache"))
    folder = os.environ.get("TIKTOKEN_CACHE_DIR", default)
    try:
        return bool(folder) and hashlib.sha256(Path(folder, _CACHED_NAME).read_bytes()).hexdigest() == _SHA256
    except OSError:
        return False
