"""Which models take images, what those cost in the plan, and adapters with tensors for the tower."""

import copy
import dataclasses
import json
import shutil
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from smidgen.contracts.config import ModelConfig
from smidgen.contracts.messages import AdapterUse, LoadAdapter, Merge
from smidgen.errors import InvalidRequest
from smidgen.plan.cards import CARDS
from smidgen.plan.machine import Machine
from smidgen.plan.planner import Planner, open_model
from smidgen.plan.shares import Need, divide
from smidgen.runner import memory, startup
from smidgen.tools.bench.compared_models import COMPARED_MODELS
from smidgen.tools.bench.tower_checkpoint import TOWER, write_with_tower
from support.adapters import adapter_files
from support.image_core import ImageCore
from support.images import change_json, photo

IMAGE = photo(70, 41)


def copied(model, tmp_path):
    return dataclasses.replace(model, folder=shutil.copytree(model.folder, tmp_path / "model"))


def change_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path)


def without(part):
    return lambda folder: change_tensors(folder, lambda all: {name: all[name] for name in all if part not in name})


def change_tower(folder, **changes):
    tower = json.loads((folder / "config.json").read_text())["vision_config"]
    change_json(folder / "config.json", vision_config=tower | changes)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "has no preprocessor_config.json"),
        (lambda folder: (folder / "preprocessor_config.json").write_text("{"), "not valid JSON"),
        (lambda folder: change_json(folder / "preprocessor_config.json", image_std=[0, 0, 0]), "image_std"),
        (lambda folder: change_json(folder / "config.json", image_token_id=65), "tokenizer has no added token 65"),
        (lambda folder: change_json(folder / "config.json", image_token_id=999), "beyond its vocabulary"),
        (lambda folder: change_tower(folder, hidden_act="unheard"), "transformers cannot run its vision tower"),
        (lambda folder: change_tower(folder, intermediate_size=8), "has shape"),
        (without("visual."), "has no vision tower"),
        (without("blocks.1.norm1"), "lacks the tensor visual.blocks.1.norm1"),
    ],
)
def test_a_folder_that_lacks_something_for_images_serves_text_and_says_why(tiny, tmp_path, caplog, spoil, cause):
    model = copied(tiny("qwen3-vl"), tmp_path)
    spoil(model.folder)
    core = ImageCore(model)
    core.check([("Only text", [])])
    with pytest.raises(InvalidRequest, match=f"text only, since .*{cause}") as refusal:
        core.prepared(model.placeholder, [IMAGE])
    assert cause in caplog.text and str(tmp_path) not in str(refusal.value)


def test_text_only_loads_no_tower(tiny):
    core = ImageCore(tiny("qwen3.5"), text_only=True)
    assert core.loop.runner.images is None and not core.loop.runner.model.has_rope_offsets
    with pytest.raises(InvalidRequest, match="served with text_only"):
        core.prepared("<image>", [IMAGE])


@pytest.mark.parametrize("spare", [0, 2**18], ids=["no cache", "a short context"])
def test_a_model_with_room_only_for_text_gives_up_its_tower(tiny, spare):
    towers = []
    take_images = startup.Runner.take_images

    def note_tower(runner, images):
        if hasattr(images, "encoder"):
            towers.append(weakref.ref(images.encoder.tower.visual.patch_embed.proj.weight))
        take_images(runner, images)

    with (
        mock.patch.object(startup.Runner, "take_images", note_tower),
        mock.patch.object(memory, "_spare_host_bytes", lambda *_: spare if towers[0]() is not None else 2**30),
    ):
        core = ImageCore(tiny("qwen3-vl"), adapter_api=True, kv_cache_tokens=None)
    core.check([("Only text", [])])
    assert "too little memory" in core.prompts.refusal and core.loop.ready.max_context == 512


def test_a_tower_takes_no_room_that_another_model_needs_and_the_plan_says_what_to_do(tiny):
    config = ModelConfig(model=str(tiny("qwen3-vl").folder), image_cache_mib=20 * 1024)
    planner = Planner(config, Machine(CARDS["h100"]), *open_model(tiny("qwen3-vl").folder, config))
    need = planner.need
    assert 0.25 < need.optional < need.likely < 0.3

    def shares(other):
        return divide({"first": need, "second": Need(other, other)}, {}, 1, "a GPU").shares

    assert shares(0.9)["second"] >= 0.9 and shares(0.9)["first"] >= need.likely - need.optional
    assert shares(0.7)["second"] >= 0.7 and shares(0.7)["first"] >= need.likely
    assert any("text_only" in line for line in planner.plan(0.1).advice)


def test_settings_as_transformers_5_saves_them_and_a_limit_on_tokens(tiny, tmp_path):
    model = copied(tiny("qwen3-vl"), tmp_path)
    own = model.folder / "preprocessor_config.json"
    (model.folder / "processor_config.json").write_text(f'\ufeff{{"image_processor":\r\n{own.read_text()}}}')
    own.unlink()
    model.processor = type(model.processor)(patch_size=4, size={"shortest_edge": 16**2, "longest_edge": 20 * 8**2})
    ImageCore(model, max_image_tokens=20).check([(model.placeholder, [IMAGE])])


def test_experts_with_their_inputs_first_as_qwen3_vl_is_uploaded(tiny, tmp_path):
    model = copied(tiny("qwen3-vl-moe"), tmp_path)
    stacks = {name: each.mT.contiguous() for name, each in model.model.state_dict().items() if ".experts." in name}
    change_tensors(model.folder, lambda all: {name: all[name] for name in all if ".experts." not in name} | stacks)
    ImageCore(model).check([(model.placeholder, [IMAGE])])


def test_a_quantized_tower_under_the_names_of_transformers_4(tiny, tmp_path):
    model = copied(tiny("gemma3"), tmp_path)
    model.model = copy.deepcopy(model.model)
    quantized = {}
    for name, linear in model.model.model.vision_tower.named_modules():
        if name.endswith("fc1"):
            scale = linear.weight.abs().max() / 448
            codes = (linear.weight / scale).to(torch.float8_e4m3fn)
            linear.weight.copy_(codes.float() * scale)
            quantized |= {f"vision_tower.{name}.weight": codes, f"vision_tower.{name}.weight_scale": scale}

    def as_uploaded(tensors):
        plain = {name.replace("vision_model.", ""): tensor for name, tensor in (tensors | quantized).items()}
        return {name.replace("vision_tower.", "vision_tower.vision_model."): plain[name] for name in plain}

    change_tensors(model.folder, as_uploaded)
    change_json(model.folder / "config.json", quantization_config={"quant_method": "fp8"})
    ImageCore(model).check([(model.placeholder, [IMAGE])])


def test_the_plan_has_the_tower_and_the_cache_on_the_first_rank(tiny):
    model = tiny("qwen3-vl")

    def ranks(machine, **settings):
        config = ModelConfig(model=str(model.folder), kv_cache_tokens=2048, **settings)
        return Planner(config, machine, *open_model(model.folder, config)).plan().ranks

    [on_cpu] = ranks(Machine.of(torch.device("cpu")), disable_kernels="all")
    assert on_cpu.weights == ImageCore(model).loop.ready.weight_bytes
    assert 255 * 2**20 < on_cpu.images <= 256 * 2**20
    h100 = Machine(CARDS["h100"])
    first, second = ranks(h100, tensor_parallel=2, image_cache_mib=1)
    text_first, text_second = ranks(h100, tensor_parallel=2, text_only=True)
    assert first.weights - text_first.weights == 2 * model.model.model.visual.num_parameters()
    assert first.images > 2**20 and (second, text_first.images) == (text_second, 0)


def test_the_benchmarks_shape_has_the_tensors_of_transformers_tower(tmp_path):
    from transformers import AutoConfig, Qwen3_5MoeVisionModel

    shape = COMPARED_MODELS["qwen3.5-35b-a3b-fp8"]
    small = {"vocab_size": 300, "num_hidden_layers": 1, "layer_types": ["full_attention"], "hidden_size": 128}
    small |= {"num_experts": 8, "moe_intermediate_size": 128, "num_attention_heads": 2, "mtp_num_hidden_layers": 0}
    tower = TOWER | {"depth": 1, "hidden_size": 64, "intermediate_size": 64}
    write_with_tower(tmp_path, shape._replace(config=shape.config | small), tower)
    theirs = Qwen3_5MoeVisionModel(AutoConfig.from_pretrained(tmp_path).vision_config)
    core = ImageCore(SimpleNamespace(folder=tmp_path))
    theirs.load_state_dict(core.encoder.tower.visual.state_dict())
    [answer] = core.run([core.prepared("<|image_pad|>", [IMAGE])])
    assert len(answer.token_ids) == 4 and core.encoded == 1


def adapted(model, folder, targets, is_tower_trained=True, **settings):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    trained = get_peft_model(copy.deepcopy(model.model), LoraConfig(r=4, target_modules=targets, **settings)).eval()
    for name, parameter in trained.requires_grad_(False).named_parameters():
        if "lora_B" in name and (is_tower_trained or "visual" not in name):
            parameter.normal_(std=0.1)
    trained.save_pretrained(folder)
    return trained


def load(core, adapter_id, *folders, merge=None):
    core.loop.runner.adapters.load(LoadAdapter(adapter_id, [*map(adapter_files, folders)], merge))
    return AdapterUse(adapter_id, f"key {adapter_id}")


def test_adapters_change_the_decoder_and_the_tower_as_in_peft(tiny, tmp_path):
    model = tiny("qwen3-vl")
    core = ImageCore(model, adapter_api=True, adapter_slots=1)
    cases = [(f"See {model.placeholder} here", [IMAGE])]
    core.check(cases)
    for number, settings in enumerate([{"is_tower_trained": False}, {}, {"use_dora": True}]):
        trained = adapted(model, tmp_path / str(number), ["q_proj", "down_proj", "qkv", "linear_fc2"], **settings)
        core.check(cases, adapter=load(core, number, tmp_path / str(number)), model=trained)
        assert core.encoded == 1 + number
    core.check(cases)

    adapted(model, tmp_path / "convolution", ["q_proj", "patch_embed.proj"])
    for adapter, cause in [
        (load(core, 3, tmp_path / "convolution"), "patch_embed.proj.lora_A.weight is no LoRA of a linear layer"),
        (load(core, 4, tmp_path / "0", tmp_path / "1", merge=Merge((0.5, 0.5))), "cannot be merged"),
    ]:
        refusal, answer = core.run([core.prepared(*cases[0]), core.prepared("Text", [])], adapter)
        assert cause in refusal and len(answer.token_ids) == 4
