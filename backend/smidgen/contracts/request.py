"""What every protocol translates to and from: a Request, and the Deltas of its answer."""

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from smidgen.contracts.messages import FinishReason
from smidgen.contracts.pooling.params import PoolingParams
from smidgen.contracts.sampling import SamplingParams
from smidgen.errors import InvalidRequest

if TYPE_CHECKING:
    import numpy as np


def check_prompt_types(text_name: str, text: object, ids_name: str, ids: object) -> None:
    """Either may be None. The names are those that the caller knows them by."""
    if not isinstance(text, str | None):
        raise InvalidRequest(f"{text_name} must be a string, not {reprlib.repr(text)}")
    if ids is not None and not (isinstance(ids, list) and set(map(type, ids)) <= {int}):
        raise InvalidRequest(f"{ids_name} must be a list of whole numbers, not {reprlib.repr(ids)}")


class WithDefaultLength(SamplingParams):
    """Its max_tokens is the model's default and not the caller's choice, so it shrinks to fit the context."""


@dataclass(slots=True)
class Request:
    """A prompt, as text or as token ids, and how to continue it.

    Tokenizing fills in `prompt_ids` beside `prompt`. Either may be changed afterwards, and the changed one counts.
    """

    prompt: str | None = None
    prompt_ids: list[int] | None = None
    sampling: SamplingParams = field(default_factory=SamplingParams)
    is_chat: bool = False  # `prompt` is from Tokenizer.render_chat
    pooling: PoolingParams | None = None  # asks for an embedding or a score, in place of an answer
    # One for each placeholder in the prompt: a file's bytes, base64, a URL, a Path or a PIL image.
    # Tokenizing puts them as the model reads them in their place.
    images: list[Any] = field(default_factory=list, repr=False, kw_only=True)
    _as_tokenized: tuple[str | None, list[int]] | None = field(default=None, repr=False, compare=False)
    _pooling_as_tokenized: PoolingParams | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        self.source()

    def source(self) -> str | list[int]:
        """The form of the prompt that counts. Raises InvalidRequest if a field is wrong."""
        text = self.prompt
        ids = self.prompt_ids
        check_prompt_types("prompt", text, "prompt_ids", ids)
        if not isinstance(self.sampling, SamplingParams):
            raise InvalidRequest(f"sampling must be a SamplingParams, not {reprlib.repr(self.sampling)}")
        if not isinstance(self.pooling, PoolingParams | None):
            raise InvalidRequest(f"pooling must be a PoolingParams, not {reprlib.repr(self.pooling)}")
        if not isinstance(self.images, list | tuple):
            raise InvalidRequest(f"images must be a list, not {reprlib.repr(type(self.images).__name__)}")
        old_text, old_ids = self._as_tokenized or (None, None)
        if text is not None and ids == old_ids and self.pooling is not self._pooling_as_tokenized:
            return text  # its query or its prompt_name may have changed
        if ids is not None and text in (None, old_text):
            return ids
        if text is not None and ids in (None, old_ids):
            return text
        raise InvalidRequest("a request needs either prompt or prompt_ids, with the other set to None")

    def tokenized(self, ids: list[int]) -> Self:
        """A copy that has `ids` as the tokens of its prompt."""
        return replace(
            self, prompt_ids=list(ids), _as_tokenized=(self.prompt, list(ids)), _pooling_as_tokenized=self.pooling
        )


@dataclass(slots=True)
class Delta:
    """The next part of an answer, or a whole one."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # the token that stopped the answer is among them
    finish_reason: FinishReason | None = None  # set on the last part
    num_prompt_tokens: int = 0
    logprobs: list[float] = field(default_factory=list)  # of each token, if sampling.logprobs is not None
    top_logprobs: list[dict[int, float]] = field(default_factory=list)  # likewise; the likeliest first
    prompt_logprobs: list[float] = field(default_factory=list)  # on the first part, if asked for
    prompt_top_logprobs: list[dict[int, float]] = field(default_factory=list)  # likewise, if alternatives were
    num_cached_tokens: int = 0  # those of the prompt that came from the prefix cache
    queue_seconds: float | None = field(default=None, compare=False)  # on the first part: its wait for the batch
    stop_string: str | None = None  # on the last part, if one of sampling.stop ended the answer
    pooled: "np.ndarray | None" = field(default=None, compare=False)  # for `pooling`: the embedding, or the scores

    @classmethod
    def join(cls, parts: Iterable["Delta"]) -> Self:
        whole = cls()
        texts = []
        for part in parts:
            texts.append(part.text)
            whole.token_ids += part.token_ids
            whole.logprobs += part.logprobs
            whole.top_logprobs += part.top_logprobs
            whole.prompt_logprobs += part.prompt_logprobs
            whole.prompt_top_logprobs += part.prompt_top_logprobs
            whole.finish_reason = part.finish_reason or whole.finish_reason
            whole.num_prompt_tokens = part.num_prompt_tokens or whole.num_prompt_tokens
            whole.num_cached_tokens = part.num_cached_tokens or whole.num_cached_tokens
            whole.queue_seconds = whole.queue_seconds or part.queue_seconds
            whole.stop_string = part.stop_string or whole.stop_string
            whole.pooled = whole.pooled if part.pooled is None else part.pooled
        whole.text = "".join(texts)
        return whole
