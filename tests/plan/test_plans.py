"""Plans for models of real sizes, whose files have only their headers."""

import json
import logging
import subprocess
import sys

import pytest
import torch

from smidgen import CheckpointError, ConfigError, EngineError, ModelConfig, SmidgenError
from smidgen.commands.main import main
from smidgen.contracts.messages import Load
from smidgen.plan import sizing
from smidgen.plan.cards import CARDS
from smidgen.plan.machine import Machine
from smidgen.plan.shares import Need, divide
from smidgen.plan.together import plan_together
from smidgen.ranks.group import Group
from smidgen.runner.startup import start_runner
from smidgen.tools.bench.shapes import SHAPES
from support.core import Core
from support.headers import write_hollow_checkpoint, write_hollow_gemma3_27b
from support.models import copy_committed, edit_config, edit_tensors

GIB = 2**30


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("hollow")
    folders = {name: write_hollow_checkpoint(root / name, SHAPES[name]) for name in ("1b", "8b", "70b", "8x7b")}
    return folders | {"8b-dense": write_hollow_checkpoint(root / "8b-dense", SHAPES["8b"], dense=True)}


def planned(gpu, **configs):
    return plan_together(configs, lambda config: Machine(CARDS.get(gpu)))


def plan_of(folder, gpu, **keys):
    return planned(gpu, only=ModelConfig(model=folder, **keys))["only"]


def test_a_70b_on_an_h100(models):
    plan = plan_of(models["70b"], "h100").plan
    [rank] = plan.ranks
    in_layers, tables = 80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672), 2 * 128256 * 8192
    assert rank.weights == in_layers // 2 + in_layers // 128 * 4 + 2 * tables + 161 * 8192 * 4
    assert rank.kv_cache == plan.kv_cache_tokens * 80 * 2 * 1024 * 2
    assert 0.89 < rank.total / plan.device_bytes < 0.92
    assert (plan.kernels["int_matmul"], plan.dtype, plan.max_batch_size) == ("gluon", "bfloat16", 1024)


def test_windows_let_gemma3_27b_hold_many_long_requests_and_cost_short_ones_little(tmp_path):
    folder = write_hollow_gemma3_27b(tmp_path / "gemma")
    plan = plan_of(folder, "h100", max_context=32000, disable_kernels="head_screen").plan
    [rank] = plan.ranks
    keeping_all = rank.kv_cache // (62 * 2 * 16 * 128 * 2)  # tokens
    assert plan.requests[32000] >= 14 and keeping_all // 32000 == 2
    assert plan.requests[1024] >= 0.98 * keeping_all // 1024


def test_a_plan_for_a_gpu_needs_no_triton(models):
    without_triton = (
        "import sys; sys.modules['triton'] = None; from smidgen.commands.main import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", without_triton, "plan", models["8x7b"], "--gpu", "h100", "--fp8-activations"]
    assert "It fits" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("gpu", "keys", "expected"),
    [
        ("a10g", {}, {"int_matmul": "triton", "expert_matmul": "triton"}),
        ("t4", {}, {"int_matmul": "torch", "attention": "torch"}),
        ("h100", {"disable_kernels": "gluon,attention"}, {"int_matmul": "triton", "attention": "torch"}),
        ("h100", {"dtype": "float32"}, {"int_matmul": "torch", "sample": "triton"}),
    ],
)
def test_the_kernels_follow_the_card_and_the_config(models, gpu, keys, expected):
    assert plan_of(models["8x7b"], gpu, **keys).plan.kernels.items() >= expected.items()


@pytest.mark.parametrize(
    ("model", "gpu", "keys", "advised"),
    [
        ("70b", "a10g", {}, ["tensor_parallel"]),
        ("8b-dense", "t4", {}, ["quantization", "tensor_parallel"]),
        ("8b-dense", "l4", {"max_context": 100_000}, ["max_context", "quantization", "tensor_parallel"]),
        ("8b", "l4", {"kv_cache_tokens": 10**6}, ["kv_cache_tokens", "tensor_parallel"]),
        ("8b", "l4", {"adapter_api": True, "adapter_slots": 64}, ["adapter_slots", "tensor_parallel"]),
        ("8b", "h100", {"memory_fraction": 0.12}, ["memory_fraction", "max_batch_size", "tensor_parallel"]),
    ],
)
def test_each_piece_of_advice_makes_it_fit(models, model, gpu, keys, advised):
    outcome = plan_of(models[model], gpu, **keys)
    changes = [dict(pair.split(": ") for pair in advice.split(" and ")) for advice in outcome.plan.advice]
    assert not outcome.fits
    assert [next(iter(change)) for change in changes] == advised
    for change in changes:
        assert plan_of(models[model], gpu, **keys | change).fits
        if size := int(change.get("tensor_parallel", 0)):
            smaller = plan_of(models[model], gpu, **keys | {"tensor_parallel": size - 1})
            assert smaller.plan.kv_cache_tokens < 2048


@pytest.mark.parametrize(("keys", "pieces"), [({}, 14 * 33), ({"adapter_api": True}, 2 * 14 * 33)])
def test_the_drivers_memory_for_piecewise_graphs_counts_only_where_they_are_recorded(models, keys, pieces):
    recorded, launched = (
        plan_of(models["8b"], "h100", **keys, **kernels).plan.ranks[0]
        for kernels in ({}, {"disable_kernels": "attention"})
    )
    assert recorded.overhead - launched.overhead == pieces * 2**17


def test_only_a_sure_miss_is_refused(models):
    near, far = (plan_of(models["8b"], "h100", memory_fraction=fraction) for fraction in (0.12, 0.06))
    assert (near.fits, near.is_refused, far.is_refused) == (False, False, True)
    assert "gives the model 4.75 GiB. Its weights need 5.41 GiB" in str(far.error)
    assert "It would fit with memory_fraction: 0.15" in str(far.error)
    assert plan_of(models["8b"], "h100", memory_fraction=0.15).fits


def test_a_worker_refuses_before_it_reads_a_weight(models, monkeypatch):
    monkeypatch.setattr("smidgen.checkpoint.reader.refuse_zeroed", lambda paths: None)  # hollow files are all zeros
    with pytest.raises(EngineError, match=r"out of memory: .* Its weights need 37\.\d+ GiB"):
        Core(models["70b"], kv_cache_tokens=None, memory_fraction=0.001)  # its zero points would be refused


def test_a_worker_loads_what_its_plan_doubts(tiny_llama, monkeypatch, caplog):
    monkeypatch.setattr(sizing, "CPU_PROCESS_BYTES", 2**50)
    with caplog.at_level(logging.INFO, "smidgen"):
        assert Core(tiny_llama).ready.kv_cache_tokens == 4096
    assert "It may not fit" in caplog.text


def test_models_of_unequal_size_get_their_weights_and_equal_parts_of_the_rest(models):
    outcomes = planned("h100", **{name: ModelConfig(model=models[name]) for name in ("1b", "70b")})
    small, large = outcomes["1b"], outcomes["70b"]
    assert small.fits and large.fits
    assert small.device_share + large.device_share == pytest.approx(1)
    assert not plan_of(models["70b"], "h100", memory_fraction=0.45).fits
    assert small.plan.ranks[0].kv_cache == pytest.approx(large.plan.ranks[0].kv_cache, abs=3 * GIB)


def test_where_not_all_fit_the_first_ones_do(models):
    order = {"a": "8b-dense", "b": "8b-dense", "c": "70b", "d": "1b"}
    outcomes = planned("l4", **{name: ModelConfig(model=models[model]) for name, model in order.items()})
    assert {name for name, outcome in outcomes.items() if outcome.is_refused} == {"b", "c"}
    assert "is left beside a." in str(outcomes["b"].error)
    assert outcomes["a"].fits


def test_a_stated_fraction_stands_and_unknown_needs_get_an_equal_part():
    division = divide({"known": Need(0.1, 0.1), "unknown": None}, {"stated": 0.5}, 0.9, "")
    assert division.shares == pytest.approx({"known": 0.25, "unknown": 0.25})
    assert not divide({}, dict.fromkeys("abcdefghij", 0.1), 0.9, "").refused
    division = divide({"other": Need(0.1, 0.1)}, {"a": 0.6, "b": 0.5}, 0.9, "")
    assert "add up to over 1: a has 0.6, b has 0.5" in str(division.refused["b"])
    assert (set(division.refused), division.shares) == ({"a", "b"}, pytest.approx({"other": 1}))


O_PROJ = "model.layers.0.self_attn.o_proj"


@pytest.mark.parametrize(
    ("name", "damage", "keys"),
    [
        ("awq-qwen2-g64", lambda folder: edit_config(folder, model_type="mamba"), {}),
        ("awq-qwen2-g64", lambda folder: edit_config(folder, intermediate_size=128), {}),
        ("awq-qwen2-g64", lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), {}),
        (
            "awq-qwen2-g64",
            lambda folder: (folder / "model.safetensors").rename(folder / "m-00001-of-00002.safetensors"),
            {},
        ),
        ("awq-qwen2-g64", None, {"quantization": "gptq"}),
        ("awq-qwen2-g64", None, {"tensor_parallel": 99}),
        ("awq-qwen2-g64", None, {"max_context": 10**8}),
        ("bnb-llama-nf4-dq", lambda folder: edit_config(folder, vocab_size=99), {}),
        ("ct-llama-nvfp4a16", lambda folder: edit_tensors(folder, {f"{O_PROJ}.weight_scale": None}), {}),
        ("fp8-qwen3-block", lambda folder: edit_config(folder, num_hidden_layers=9, layer_types=None), {}),
        ("gptq-qwen3-moe", lambda folder: edit_tensors(folder, {f"{O_PROJ}.qzeros": torch.zeros(1)}), {}),
    ],
)
def test_errors_are_the_loaders(tmp_path, name, damage, keys):
    folder = copy_committed(name, tmp_path)
    if damage:
        damage(folder)
    config, group = ModelConfig(model=folder, **keys), Group(torch.device("cpu"))
    group.size = config.tensor_parallel
    with pytest.raises((CheckpointError, ConfigError)) as loading:
        start_runner(Load(config, folder), lambda _: None, group)
    error = plan_of(folder, "h100", **keys).error
    assert isinstance(error, SmidgenError)
    assert (type(error), str(error)) == (loading.type, str(loading.value))


def test_the_command_as_text(models, capsys):
    assert main(["plan", str(models["70b"]), "--gpu", "A10G", "--gpus", "2"]) == 1
    assert "tensor_parallel: 3 (on that many GPUs)" in capsys.readouterr().out
    assert main(["plan", str(models["70b"]), "--gpu", "a10g", "--gpus", "4", "--tensor-parallel", "4"]) == 0
    text = capsys.readouterr().out
    assert "gptq: int4 with groups of 128" in text and "ranks 1-3" in text and "The context is cut from 131072" in text
    assert main(["plan", str(models["70b"]), "--gpu", "a10g", "--gpus", "2", "--tensor-parallel", "4"]) == 1
    assert "needs 4 GPUs, but there are 2" in capsys.readouterr().out
    assert main(["plan", str(models["70b"]), "--gpus", "2"]) == 1
    assert "--gpus needs --gpu" in capsys.readouterr().err


def test_the_command_as_json_for_a_repository(models, tmp_path, capsys):
    for name, text in (("good", f"model: {models['8b']}"), ("wrong", "modle: x")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.yaml").write_text(text)
    assert main(["plan", str(tmp_path), "--gpu", "l4", "--gpu-memory", "20", "--json"]) == 1
    good, wrong = json.loads(capsys.readouterr().out).values()
    assert (good["fits"], good["device_bytes"], wrong["fits"]) == (True, 20 * GIB, False)
    assert good["requests"]["4096"] == good["kv_cache_tokens"] // 4096
    assert "unknown key 'modle'" in wrong["error"]


def test_a_plan_says_what_it_did_not_check(tmp_path, capsys):
    folder = copy_committed("awq-qwen2-g64", tmp_path)
    (folder / "tokenizer.json").write_text("{")
    for flags in ([], ["--json"]):
        main(["plan", str(folder), *flags])
    text, _, data = capsys.readouterr().out.partition("{")
    [plan] = json.loads("{" + data).values()
    assert "It fits" in text and "the tokenizer" in text.partition("Not checked")[2]
    assert "the tokenizer and its chat template" in plan["not_checked"]
