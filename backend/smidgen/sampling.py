"""How a request's tokens are chosen and when it stops, under vLLM's names and defaults."""

from pydantic import BaseModel, ConfigDict, Field

MAX_LOGPROBS = 20


class SamplingParams(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    max_tokens: int | None = Field(16, ge=1)  # None: until the context is full
    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(1.0, ge=0)  # 0: greedy
    top_k: int = Field(0, ge=-1)  # 0 or -1: off
    top_p: float = Field(1.0, gt=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, gt=0)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)  # how many alternatives go with each token
    prompt_logprobs: int | None = Field(None, ge=0, le=0)  # 0: score the prompt's own tokens
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    cache_salt: str | None = None
