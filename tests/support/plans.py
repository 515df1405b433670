"""A plan, held to what the loader itself makes."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from smidgen import ModelConfig
from smidgen.checkpoint import Checkpoint
from smidgen.model.config_json import read_spec
from smidgen.model.heads.choice import own_head
from smidgen.model.loading import DecoderLoader
from smidgen.model.lora import AdapterSlots
from smidgen.ops import Ops, Selector, Target, selector
from smidgen.plan.cards import CARDS
from smidgen.plan.machine import Machine
from smidgen.plan.planner import Planner, open_model
from smidgen.ranks.group import Group
from smidgen_kernels.gpu import Gpu

CPU = torch.device("cpu")


class PosingAsGpu(str):
    """A device for which kernels are chosen as for a GPU, while torch keeps the tensors on the CPU."""

    type = "cuda"


def loaded(folder, config, card, dtype, rank):
    """One rank as the real loader and the real packers make it. No kernel runs."""
    spec, group = read_spec(folder, config), Group(CPU)
    group.rank, group.size = rank, config.tensor_parallel
    gpu = card and Gpu(card.capability, card.processors, 0)
    trades = {"fp8_activations": config.fp8_activations, "int8_head": config.head_quantization == "int8"}
    target = Target(PosingAsGpu("cpu") if card else CPU, dtype, 16, config.fp8_arithmetic, True, gpu, **trades)
    target = replace(target, screens_head=True, max_expert_adapter_rank=config.max_expert_adapter_rank or 0)
    with mock.patch.multiple(selector, self_test=mock.Mock(), finish_work=mock.Mock(), is_poisoned=lambda _: False):
        ops = Ops(Selector(target), spec.norm_shape, spec.vocab_size)
        checkpoint = Checkpoint(folder, config.quantization, CPU)
        head = own_head(config, spec, checkpoint)
        decoder = DecoderLoader(spec, checkpoint, ops, group, 64).decoder(lambda done: None, head)
    with mock.patch("torch.empty", wraps=torch.empty) as empty:
        AdapterSlots(ops, decoder.lora_layers, config.adapter_slots, config.max_adapter_rank)
    count, capacity = empty.call_args_list[0].args
    return decoder.nbytes, count * capacity * dtype.itemsize, ops.kernels


def assert_planned_as_loaded(folder: Path, gpu, ranks, **keys):
    config = ModelConfig(model=folder, tensor_parallel=ranks, adapter_api=True, adapter_slots=2, **keys)
    planner = Planner(config, Machine(CARDS.get(gpu)), *open_model(folder, config))
    plan, kernels = planner.plan(), {}
    for rank, planned in enumerate(plan.ranks):
        weights, slots, own_kernels = loaded(folder, config, CARDS.get(gpu), getattr(torch, plan.dtype), rank)
        kernels |= own_kernels
        assert planned.adapter_slots == slots
        if ranks > 1 and "act-order" in str(plan.formats):  # the order itself decides how a rank's inputs are padded
            assert planner.sizing.surely_weights[rank] <= weights
        else:
            assert planned.weights == weights
    assert plan.kernels == kernels
    return plan
