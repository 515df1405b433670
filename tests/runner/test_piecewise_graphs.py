"""Short steps that hold a prompt are replayed: whole if attention follows a plan, or else in pieces around it."""

from unittest import mock

import pytest
import torch

from smidgen.model.decoder import Decoder
from smidgen.runner.attention_plans import AttentionPlanner
from smidgen.runner.graphs.piecewise import PiecewiseGraphs, piecewise_graph_sizes
from smidgen.runner.graphs.planned import PlannedGraphs
from smidgen.runner.limits import gpu_bytes_of, piecewise_tokens_for
from support.core import Core, assert_float16_logits, prompt_of
from support.dense_adapters import DenseAdapters
from support.models import COMMITTED, write_llama

SETTINGS = {"dtype": "float16", "max_step_tokens": 2048, "prefix_cache": False}


@pytest.mark.parametrize(
    ("gpu_bytes", "hidden", "ranks", "largest_step", "last_sizes"),
    [
        (None, 4096, 1, 256, []),
        (24 << 30, 4096, 1, 2048, [128, 192, 256]),
        (24 << 30, 16384, 1, 2048, [16, 32, 64]),
        (80 << 30, 2048, 1, 8192, [768, 896, 1024]),
        (80 << 30, 8192, 1, 8192, [128, 192, 256]),
        (80 << 30, 8192, 4, 8192, [768, 896, 1024]),
        (80 << 30, 4096, 1, 130, [64, 128, 130]),
        (80 << 30, 4096, 1, 7, [7]),
    ],
)
def test_the_sizes_follow_the_card_the_model_and_the_step(gpu_bytes, hidden, ranks, largest_step, last_sizes):
    most = piecewise_tokens_for(mock.Mock(hidden_size=hidden, has_experts=False), gpu_bytes, ranks, largest_step)
    assert piecewise_graph_sizes(most)[-3:] == last_sizes


@pytest.mark.parametrize(
    ("hidden", "last_sizes"),
    [(1024, [3072, 3584, 4096]), (2048, [3072, 3584, 4096]), (2880, [1536, 1792, 2048]), (8192, [128, 192, 256])],
)
def test_a_narrow_model_with_experts_has_longer_graphs(hidden, last_sizes):
    most = piecewise_tokens_for(mock.Mock(hidden_size=hidden, has_experts=True), 80 << 30, 1, 8192)
    assert piecewise_graph_sizes(most)[-3:] == last_sizes


@pytest.fixture(params=["whole", "in pieces"])
def either_kind_of_graph(request, monkeypatch):
    if request.param == "in pieces":
        of = AttentionPlanner.of
        monkeypatch.setattr(AttentionPlanner, "of", lambda decoder: of(decoder)._replace(plans_every_mixer=False))


def launched_steps(core, requests):
    """The answers, and how many tokens each step had that no graph ran."""
    with mock.patch.object(Decoder, "forward", autospec=True, side_effect=Decoder.forward) as launched:
        return core.run(requests), [len(call.args[1].tokens) for call in launched.call_args_list]


@pytest.mark.gpu
def test_every_size_equals_transformers_after_any_other(tmp_path, either_kind_of_graph):
    model = write_llama(tmp_path, max_position_embeddings=2048)
    core = Core(tmp_path, "cuda", **SETTINGS)
    most = piecewise_tokens_for(core.loop.runner.decoder.spec, gpu_bytes_of(torch.device("cuda")), 1, 2048)
    for length in (most, 2, most + 1, *(size - 1 for size in piecewise_graph_sizes(most)[::-1]), 17, 128, 129):
        prompt = prompt_of(length, length)
        [answer], launched = launched_steps(core, [(prompt, {"max_tokens": 3})])
        assert launched == [length] * (length > most)
        assert_float16_logits(model, prompt, answer)


@pytest.mark.gpu
def test_prompts_join_running_requests_with_other_adapters(tmp_path, either_kind_of_graph):
    write_llama(tmp_path / "model", max_position_embeddings=2048)
    core, dense = (
        Core(tmp_path / "model", "cuda", max_batch_size=3, adapter_api=True, **SETTINGS),
        DenseAdapters(tmp_path / "model"),
    )
    adapters = {None: None} | {seed: core.load_adapter(dense.write(tmp_path / str(seed), seed)) for seed in (1, 2)}
    seeds = [None, None, None, None, 1, None, 2, 1, 2, None]
    requests = [
        (prompt_of(5 + 37 * index % 80, index), {"max_tokens": 3 + 5 * index % 11, "adapter": adapters[seed]})
        for index, seed in enumerate(seeds)
    ]
    seeds.append(1)
    requests.append((prompt_of(1100), {"max_tokens": 2, "adapter": adapters[1]}))
    answers, launched = launched_steps(core, requests)
    assert len(launched) == 1 and launched[0] >= 1100
    for seed, (prompt, _), answer in zip(seeds, requests, answers, strict=True):
        assert_float16_logits(dense.merged(seed), prompt, answer)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "trades"),
    [
        ("ct-llama3-fp8-static", {}),
        ("fp8-qwen3-block", {"kv_cache_dtype": "fp8"}),
        ("gptq-qwen3-moe", {}),
        ("autogptq-llama-4b-g128-legacy", {"fp8_activations": True}),
    ],
)
def test_a_step_with_no_padding_gives_the_same_bits_as_its_launches(name, trades):
    core, requests = Core(COMMITTED / name, "cuda", **SETTINGS, **trades), [(prompt_of(192), {"max_tokens": 1})]
    [replayed], none = launched_steps(core, requests)
    with (
        mock.patch.object(PlannedGraphs, "size_for", return_value=None),
        mock.patch.object(PiecewiseGraphs, "fits", return_value=False),
    ):
        [launched], one = launched_steps(core, requests)
    assert (none, one) == ([], [192]) and torch.equal(replayed.logits[0], launched.logits[0])
