"""What a request asks of a model that pools."""

from typing import Literal, Self

from pydantic import Field, model_validator

from smidgen.contracts.pooling.spec import PoolingTask
from smidgen.contracts.validation import Settings
from smidgen.errors import InvalidRequest

# The fields of SamplingParams that are not about generating, and so count for such a request too.
SHARED_SETTINGS = ("cache_salt", "lora_name", "merged_adapters", "priority")
_ONLY_FOR = {
    "dimensions": "embed",
    "prompt_name": "embed",
    "query": "rerank",
    "instruction": "rerank",
    "max_tokens_per_doc": "rerank",
}


class PoolingParams(Settings):
    """The request's prompt is the text to embed or classify, or the document to score against `query`."""

    error_type = InvalidRequest
    key_kind = "setting"

    task: PoolingTask = "embed"
    dimensions: int | None = Field(default=None, ge=1)  # keep the first so many
    prompt_name: str | None = None  # one of the checkpoint's prompts, such as query
    query: str | None = None
    instruction: str | None = None  # what makes a document relevant
    use_activation: bool | None = None  # whether to normalize an embedding, or make a probability of a score
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)  # of the whole prompt; -1: as many as fit
    truncation_side: Literal["left", "right"] = "right"  # where the text loses tokens
    max_tokens_per_doc: int | None = Field(default=None, ge=0)  # 0: no limit

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for name, task in _ONLY_FOR.items():
            if getattr(self, name) is not None and self.task != task:
                raise InvalidRequest(f"{name} is not supported with the task {self.task}, only with {task}")
        if self.truncate_prompt_tokens == 0:
            raise InvalidRequest("truncate_prompt_tokens must be at least 1, or -1 for as many as fit, not 0")
        return self
