"""A shared expert beside the routed ones, against transformers' Qwen2-MoE and PEFT."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from smidgen import ModelConfig
from smidgen.checkpoint import Checkpoint
from smidgen.checkpoint.reader import LOAD_TIME_SCHEMES
from smidgen.model.config_json import read_spec
from smidgen.model.families import FAMILIES
from smidgen.model.families.qwen import Qwen2
from smidgen.model.layers import MoeSpec
from smidgen.model.loading import DecoderLoader
from smidgen.ops import Ops, Selector, Target, selector
from smidgen.plan.cards import CARDS
from smidgen.plan.machine import Machine
from smidgen.plan.planner import Planner, open_model
from smidgen.ranks.group import Group
from support.adapters import write_adapter
from support.core import Core, prompt_of
from support.families import GQA, write_model
from support.models import LIMITS, relative_error
from support.posing import PosingAsGpu
from support.ranks import on_threads

CPU = torch.device("cpu")
PROMPT = prompt_of(20)
KEYS = GQA | {"model_type": "qwen2_moe", "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 75}
SHARED = ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj", "mlp.shared_expert.down_proj")


class Qwen2Moe(Qwen2):
    architecture = ("Qwen2MoeForCausalLM",)
    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    shared_expert_intermediate_size: int
    norm_topk_prob: bool = False

    def feed_forward(self, mlp, index):
        return MoeSpec(
            expert=replace(mlp, width=self.moe_intermediate_size),
            count=self.num_experts,
            top_k=self.num_experts_per_tok,
            normalize=self.norm_topk_prob,
            shared=replace(mlp, width=self.shared_expert_intermediate_size, up=SHARED[:2], down=SHARED[2]),
        )


@pytest.fixture(autouse=True)
def family(monkeypatch):
    monkeypatch.setitem(FAMILIES, "qwen2_moe", Qwen2Moe)


def round_projections_to_int4(model):
    for name, parameter in model.model.layers.named_parameters():
        if "_proj" in name and parameter.dim() > 1:
            for matrix in parameter.view(-1, *parameter.shape[-2:]):
                matrix.copy_(LOAD_TIME_SCHEMES["int4"](matrix).dequantize())


def logits_of(model, tokens):
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]


@pytest.mark.parametrize(("ranks", "width"), [(1, 90), (2, 90), (2, 75)])
def test_it_is_served_and_planned(tmp_path, ranks, width):
    model = write_model(tmp_path, KEYS | {"shared_expert_intermediate_size": width, "norm_topk_prob": ranks > 1})
    results = on_threads(tmp_path, ranks, PROMPT, 1, disable_kernels="all")
    assert relative_error(results[0].logits, logits_of(model, PROMPT)) < LIMITS["float32"]
    config = ModelConfig(model=tmp_path, tensor_parallel=ranks, disable_kernels="all")
    plan = Planner(config, Machine(None), *open_model(tmp_path, config)).plan()
    assert [rank.weights for rank in plan.ranks] == [result.ready.weight_bytes for result in results]


@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.parametrize(
    ("width", "has_adapters", "is_folded"), [(75, False, True), (75, True, False), (90, False, False)]
)
def test_it_joins_the_stack_where_it_can_and_the_plan_knows(tmp_path, is_stacked, width, has_adapters, is_folded):
    Gpu = pytest.importorskip("smidgen_kernels.gpu").Gpu
    keys = KEYS | {"shared_expert_intermediate_size": width, "num_hidden_layers": 1}
    write_model(tmp_path, keys, save_original_format=not is_stacked)
    config = ModelConfig(model=tmp_path, quantization="fp8", adapter_api=has_adapters)
    card = CARDS["h100"]
    plan = Planner(config, Machine(card), *open_model(tmp_path, config)).plan()
    gpu = Gpu(card.capability, card.processors, 0)
    target = Target(PosingAsGpu("cpu"), getattr(torch, plan.dtype), 16, has_adapters=has_adapters, posing_as=gpu)
    spec = read_spec(tmp_path)
    checkpoint = Checkpoint(tmp_path, "fp8", CPU)
    assert checkpoint.holds("model.layers.0.mlp.experts.0.up_proj") != is_stacked
    with mock.patch.multiple(selector, self_test=mock.Mock(), finish_work=mock.Mock(), is_poisoned=lambda _: False):
        ops = Ops(Selector(target), spec.norm_shape, spec.vocab_size)
        decoder = DecoderLoader(spec, checkpoint, ops, Group(CPU), 64).decoder(lambda done: None)
    assert (decoder.layers[0].feed_forward.shared is None) == is_folded
    assert (plan.ranks[0].weights, plan.kernels) == (decoder.nbytes, ops.kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [75, 90])
def test_on_the_gpu(tmp_path, width):
    """Every token takes all the routed experts, so that no near tie can tip."""
    model = write_model(tmp_path, KEYS | {"shared_expert_intermediate_size": width, "num_experts_per_tok": 5})
    core = Core(tmp_path, device="cuda", dtype="float16")
    answer = core.generate(PROMPT, max_tokens=4)
    expected = logits_of(model, PROMPT + answer.tokens[:-1])[-4:]
    assert relative_error(torch.stack(answer.logits), expected) < LIMITS["float16"]
    assert not core.ready.fallbacks


def test_quantizing_at_load_leaves_the_router_and_the_gate(tmp_path):
    model = write_model(tmp_path, KEYS | {"shared_expert_intermediate_size": 75})
    round_projections_to_int4(model)
    [result] = on_threads(tmp_path, 1, PROMPT, 1, quantization="int4", disable_kernels="all")
    assert relative_error(result.logits, logits_of(model, PROMPT)) < LIMITS["float32"]


def test_dora_measures_the_gate_as_it_is_stored(tmp_path):
    model = write_model(tmp_path, KEYS | {"shared_expert_intermediate_size": 75})
    round_projections_to_int4(model)
    adapted = write_adapter(model, tmp_path / "dora", use_dora=True, target_modules=["shared_expert_gate"])
    core = Core(tmp_path, adapters={"x": "unused"}, quantization="int4", disable_kernels="all")
    answer = core.generate(PROMPT, max_tokens=1, adapter=core.load_adapter(tmp_path / "dora"))
    assert relative_error(answer.logits[0], logits_of(adapted, PROMPT)[-1]) < LIMITS["float32"]


@pytest.mark.parametrize("targets", [list(SHARED), ["shared_expert_gate"]], ids=["expert", "gate"])
def test_adapters_change_it(tmp_path, targets):
    """Given a pattern, or a bare name such as up_proj, PEFT would adapt the routed experts too."""
    model = write_model(tmp_path, KEYS | {"shared_expert_intermediate_size": 75})
    adapted = write_adapter(model, tmp_path / "lora", lora_alpha=32, target_modules=targets)
    core = Core(tmp_path, adapters={"x": "unused"}, disable_kernels="all")
    answer = core.generate(PROMPT, max_tokens=1, adapter=core.load_adapter(tmp_path / "lora"))
    expected = logits_of(adapted, PROMPT)[-1]
    assert relative_error(answer.logits[0], expected) < LIMITS["float32"]
    assert relative_error(logits_of(model, PROMPT)[-1], expected) > 30 * LIMITS["float32"]
