"""A whole layer on the GPU's stacks, against the CPU's path, which other tests hold to transformers and PEFT."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from smidgen.checkpoint import Checkpoint
from smidgen.checkpoint.adapters.reader import read_adapter
from smidgen.model import lora
from smidgen.model.config_json import read_spec
from smidgen.model.loading import DecoderLoader
from smidgen.ops import Ops, Selector, Target, selector
from smidgen.ops.lora import pack, tiles_of
from smidgen.ops.selector import Rules
from smidgen.ranks.group import Group
from support import interpreter
from support.adapters import adapter_files, write_adapter
from support.families import CONFIGS, write_model
from support.models import EXHAUSTIVE, LIMITS, relative_error
from support.posing import PosingAsGpu
from support.variants import CARDS

CPU = torch.device("cpu")
SLOTS = [1, -1, 0, 1, 1, 0]  # of the tokens
# By name: the family, the ranks, and the stacks that adapters change.
CASES = {
    "biases": ("gpt-oss", 2, ["gate_up_proj", "down_proj"]),
    "folded": ("glm4-moe", 1, []),
    "dealt": ("glm4-moe", 2, ["gate_up_proj", "down_proj"]),
    "latent": ("nemotron3", 2, ["up_proj", "down_proj"]),
}
INTERPRETED = list(CASES) if EXHAUSTIVE else ["folded"]  # adapters take the interpreter long


def write_case(folder, name):
    family, _, stacks = CASES[name]
    model = write_model(folder, CONFIGS[family])
    for slot, targets in enumerate([stacks[1:], stacks] if stacks else []):
        parameters = [f"experts.{stack}" for stack in targets] + ["gate.weight", "router.weight"]
        write_adapter(
            model, folder / str(slot), r=3 + 15 * slot, lora_alpha=32, target_parameters=parameters, target_modules=[]
        )


def feed_forward(folder, name, target, rank=0, ranks=1, quantization="int8"):
    """The last layer's, as a function of x alone, which gives the rank's share."""
    *_, stacks = CASES[name]
    spec = read_spec(folder)
    group = Group(CPU)
    group.rank, group.size = rank, ranks
    is_reference = target.dtype == torch.float32
    ops = Ops(Selector(target, Rules(disabled=["all"] if is_reference else [])), spec.norm_shape, spec.vocab_size)
    checkpoint = Checkpoint(folder, quantization, torch.device(target.device))
    decoder = DecoderLoader(spec, checkpoint, ops, group, 64).decoder(lambda done: None)
    assert is_reference or (ops.fallbacks, ops.fit_cuda_graphs) == ([], True)
    half = decoder.layers[-1].feed_forward
    if not stacks:
        return partial(half, lora=None)
    slots = lora.AdapterSlots(ops, decoder.lora_layers, count=2, max_rank=18)
    for slot in range(2):
        files = adapter_files(folder / str(slot))
        adapter = read_adapter(files, slots.modules, decoder.vocabulary_site.embedding, 18, slots.experts, 18)
        with mock.patch.object(lora, "pack", lambda layers, dtype, pinned: pack(layers, dtype, pinned=False)):
            slots.install(slot, slots.prepare(adapter, base_rows=None))
    return partial(half, lora=lora.LoraBatch(slots, target.ints(tiles_of(SLOTS, at_least=4))))


def check(folder, name, device, call, **posing):
    _, ranks, stacks = CASES[name]
    target_for = partial(Target, max_tokens=16, has_adapters=bool(stacks), max_expert_adapter_rank=18)
    x = Target(CPU, torch.float16, 16).random(len(SLOTS), 180)
    expected = feed_forward(folder, name, target_for(CPU, torch.float32))(x.float())
    target = target_for(device, torch.float16, **posing)
    shares = [call(feed_forward(folder, name, target, rank, ranks), x.to(device)).float() for rank in range(ranks)]
    assert relative_error(sum(shares), expected) < LIMITS["float16"]


def replayed(run, x):
    """From a graph that was recorded with another routing."""
    recorded = torch.zeros_like(x)
    run(recorded)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run(recorded)
    recorded.copy_(x)
    graph.replay()
    return y


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_in_a_cuda_graph(tmp_path, name):
    write_case(tmp_path, name)
    check(tmp_path, name, torch.device("cuda", 0), replayed)


@pytest.mark.gpu
def test_adapters_on_fp8_experts(tmp_path):
    """The CPU runs them weight-only, and rounding the inputs of two matrices makes a difference of about 0.05."""
    write_case(tmp_path, "dealt")
    target_for = partial(Target, max_tokens=64, has_adapters=True, max_expert_adapter_rank=18)
    reference = feed_forward(tmp_path, "dealt", target_for(CPU, torch.float32), quantization="fp8")
    target = target_for(torch.device("cuda", 0), torch.float16)
    run = feed_forward(tmp_path, "dealt", target, quantization="fp8")
    for slots in (SLOTS[:1], 8 * SLOTS):  # one for each kernel
        x = target.random(len(slots), 180)
        tiles = torch.tensor(tiles_of(slots, at_least=4), dtype=torch.int32)
        expected = reference(x.float().cpu(), lora=reference.keywords["lora"]._replace(tiles=tiles))
        result = run(x, lora=run.keywords["lora"]._replace(tiles=tiles.cuda())).cpu()
        assert (result - expected).norm() < 0.1 * expected.norm()
        assert (reference(x.float().cpu(), lora=None) - expected).norm() > 0.3 * expected.norm()


@pytest.mark.slow
def test_in_the_interpreter(tmp_path):
    """In a process of its own, because the interpreter must be chosen before Triton is imported."""
    for name in INTERPRETED:
        write_case(tmp_path / name, name)
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, __file__, tmp_path], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.split() == INTERPRETED


if __name__ == "__main__":
    interpreter.speed_up()
    with mock.patch.multiple(selector, self_test=mock.Mock(), finish_work=mock.Mock(), is_poisoned=lambda _: False):
        for case in INTERPRETED:
            check(Path(sys.argv[1], case), case, PosingAsGpu("cpu"), lambda run, x: run(x), posing_as=CARDS["a100"])
            print(case, flush=True)
