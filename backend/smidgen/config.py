"""A model's settings: the keys of config.yaml, which are also flags."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

StoredFormat = Literal["gptq", "awq", "fp8", "compressed-tensors", "bitsandbytes"]
LoadTimeScheme = Literal["int8", "int4", "nf4"]


class ModelConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str = Field(min_length=1, description="a hub id, or a folder (in a file: relative to that file)")
    revision: str | None = Field(None, description="the hub branch, tag or commit")
    quantization: Literal["auto", StoredFormat, LoadTimeScheme] = Field(
        "auto", description="a stored format to check the checkpoint against, or a scheme to apply while loading"
    )
    tensor_parallel: int = Field(1, ge=1, description="how many devices share the model")
    adapters: dict[str, str] = Field({}, description="LoRA adapters, as name: hub id or folder")
    dtype: Literal["auto", "float16", "bfloat16", "float32"] = Field("auto", description="the type of activations")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto takes a GPU where there is one")
    max_context: int | None = Field(
        None, ge=2, description="the most tokens in a prompt and its answer; default: the model's, if memory allows"
    )
    memory_fraction: float | None = Field(
        None, gt=0, le=1, description="the share of the device's memory for this model; default 0.9, or 0.5 on a CPU"
    )
    kv_cache_tokens: int | None = Field(None, ge=16, description="the KV cache's size; default: measured")
    max_batch_size: int | None = Field(None, ge=1, description="the most requests that run at once; default: by device")
    max_step_tokens: int | None = Field(None, ge=1, description="the most tokens in one step; default: by device")
    prefix_cache: bool = Field(True, description="reuse the KV cache between prompts that begin alike")
