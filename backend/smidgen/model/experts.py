"""The experts of one layer, with the kernels that route tokens through them."""

from dataclasses import replace

import torch

from smidgen.model.expert_banks import OneByOne, ReadExperts, stacked
from smidgen.model.lora import LoraBatch
from smidgen.ops import Activation, Ops
from smidgen.ops.experts import Mixture
from smidgen.ops.few_tokens import Choice
from smidgen.ops.fp8_experts import most_few_rows

Routed = torch.Tensor | Choice  # a router's logits, or for few tokens the choice that they lead to


class Experts:
    def __init__(
        self,
        ops: Ops,
        read: ReadExperts,
        mixture: Mixture,
        activation: Activation,
        *,
        has_bias: bool = False,
        router_bias: torch.Tensor | None = None,
        expert_scales: torch.Tensor | None = None,
    ) -> None:
        bank = stacked(ops, read, mixture, activation, has_bias) if ops.matmuls.can_stack_experts else None
        self._bank = bank or OneByOne(ops, read, mixture, activation)
        if self._bank.orders is not None:
            mixture = replace(mixture, ordered_inputs=self._bank.orders.shape[1])
        self._send, self._combine = ops.matmuls.routing(mixture)
        self._route = ops.matmuls.route(mixture)
        self._most_dispatched = most_few_rows(mixture.experts) // mixture.top_k  # tokens
        self._own = mixture.own
        self.mixture = mixture
        self.rule = mixture.rule(router_bias, expert_scales)
        self.few_tokens = self._bank.few_tokens
        self._takes_adapters = ops.target.adapts_experts
        self.projections = self._bank.projections if self._takes_adapters else ()
        always_read = sum(vector.nbytes for vector in (router_bias, expert_scales) if vector is not None)
        self.nbytes = always_read + self._bank.nbytes
        self.step_bytes = always_read + self._bank.nbytes * mixture.top_k // mixture.experts  # for one token

    def __call__(self, x: torch.Tensor, routed: Routed, lora: LoraBatch | None = None) -> torch.Tensor:
        if isinstance(routed, Choice):
            assert self.few_tokens
            return self.few_tokens(x, routed)
        lora = lora if self._takes_adapters else None
        if self._bank.from_tokens and lora is None and len(x) > self._most_dispatched:
            routing = self._route(routed, self.rule)
            y = self._bank.from_tokens(x, routing)
        else:
            by_expert, routing = self._send(x, routed, self.rule, self._bank.orders)
            y = self._bank(by_expert, routing, lora)
        return self._combine(y, routing, self._own)
