"""The target of kernel selection: the device and the dtype that a model runs on."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from smidgen_kernels.gpu import Gpu


@dataclass(frozen=True)
class Target:
    """Where kernels run, and the limits that decide which of their variants can be launched."""

    device: torch.device
    dtype: torch.dtype
    max_tokens: int  # in one step
    fp8_arithmetic: bool = True  # where the card has it and the weights ask for it
    has_adapters: bool = False
    posing_as: "Gpu | None" = None  # run another card's variants. An estimate needs only `capability` and `is_hopper`
    fp8_cache: bool = False
    fp8_activations: bool = False  # over 4-bit weights
    int8_head: bool = False
    screens_head: bool = False  # it may keep an 8-bit copy of the head, to find the tokens that can be drawn
    max_expert_adapter_rank: int = 0  # 0: no adapter changes a routed expert

    @property
    def adapts_experts(self) -> bool:
        return self.has_adapters and self.max_expert_adapter_rank > 0

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.fp8_cache else self.dtype

    @cached_property
    def gpu(self) -> "Gpu":
        if self.posing_as:
            return self.posing_as
        from smidgen_kernels.gpu import Gpu  # imports Triton, which a CPU install may lack

        return Gpu.of(self.device)

    def random(self, *shape: int) -> torch.Tensor:
        generator = torch.Generator(self.device).manual_seed(sum(shape))
        return torch.randn(shape, device=self.device, generator=generator).to(self.dtype)

    def ints(self, values: "list[int] | torch.Tensor") -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.int32, device=self.device)
