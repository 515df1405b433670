"""A wrongly wired head gives no wrong text, so these tests check its own logits too."""

import json
import logging
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from smidgen import ModelConfig
from smidgen.contracts.messages import Load
from smidgen.ops import Selector
from smidgen.plan.cards import CARDS
from smidgen.plan.machine import Machine
from smidgen.plan.planner import Planner, open_model
from smidgen.plan.report import Outcome
from smidgen.plan.text import as_lines
from smidgen.runner import memory, startup
from smidgen.runner.speculation import paged_head
from support.adapters import write_adapter
from support.core import Core, prompt_of
from support.families import COMMON, CONFIGS
from support.models import LIMITS, NEWER, edit_config, edit_tensors
from support.mtp import Reference, errors_of, noting_passes, write_with_mtp
from support.ranks import ThreadGroup
from support.speculation import (
    assert_same_answers,
    assert_some_accepted,
    linear_costs,
    mixed_requests,
    ruled_requests,
    speculating,
)

VOCAB = COMMON["vocab_size"]
PROMPT = prompt_of(21)
SMALL = {"speculate": None, "max_batch_size": 6, "max_step_tokens": 48}


@pytest.fixture(scope="module", autouse=True)
def quick_starts():
    """No shape has to be compiled for, and no step is timed."""

    def costs(runner, *_):
        return replace(linear_costs(0.1, draft_context=runner.draft_context), has_head=bool(runner.draft_head))

    with mock.patch.object(Selector, "fast", return_value=None), mock.patch.object(startup, "time_steps", costs):
        yield


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return folder, write_with_mtp(folder, CONFIGS["qwen3.5"])


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm")
    return folder, write_with_mtp(folder, CONFIGS["glm4-moe"])


def run_checked(core, passes, reference, requests, every=1):
    passes.clear()
    answers = core.run(requests)
    texts = [prompt + answer.tokens for (prompt, _), answer in zip(requests, answers, strict=True)]
    assert max(errors_of(passes[::every], reference, texts)) < LIMITS["float32"]
    return answers


def planned(folder, **keys):
    config = ModelConfig(model=folder, **keys)
    return Planner(config, Machine(None), *open_model(folder, config)).plan()


@pytest.mark.parametrize("family", ["deepseek", "glm4-moe"])
def test_logits_equal_those_of_the_mtp_model_that_transformers_reads_from_the_same_files(tmp_path, family):
    from transformers.modeling_layers import MtpModel

    write_with_mtp(tmp_path, CONFIGS[family])
    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager").requires_grad_(False)
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]  # it expects the real model's count of layers
    model.config.num_mtp_layers = 1
    mtp = MtpModel.from_pretrained(model).requires_grad_(False)

    def head(states, tokens):
        return mtp.forward_layer(0, states, 1 + torch.arange(tokens.shape[1])[None], None, input_ids=tokens)

    with noting_passes(VOCAB) as passes:
        run_checked(speculating(tmp_path, **SMALL), passes, Reference(model, head), [(PROMPT, {"max_tokens": 8})])
    assert {len(each.chain) for each in passes} == {1, 2, 3}


@pytest.mark.parametrize("family", ["qwen3.5-moe", "qwen3-next"])
def test_heads_with_experts_whether_those_are_stacked_or_not(tmp_path, family):
    reference = write_with_mtp(tmp_path, CONFIGS[family] | {"mlp_only_layers": []})
    if family == "qwen3.5-moe":
        restack(tmp_path)
    with noting_passes(VOCAB) as passes:
        run_checked(speculating(tmp_path, **SMALL), passes, reference, [(PROMPT, {"max_tokens": 6})])


def restack(folder):
    """Qwen3.5 has its model's experts stacked and its head's apart, and Qwen3.6 has all stacked."""
    tensors = load_file(folder / "model.safetensors")
    root = "mtp.layers.0.mlp.experts"
    apart = {name: None for name in tensors if name.startswith(root)}

    def stacked(*modules):
        return torch.stack([torch.cat([tensors[f"{root}.{i}.{each}.weight"] for each in modules]) for i in range(5)])

    stacks = {f"{root}.gate_up_proj": stacked("gate_proj", "up_proj"), f"{root}.down_proj": stacked("down_proj")}
    edit_tensors(folder, apart | stacks)


def test_answers_are_unchanged_through_chunks_and_preemption(qwen):
    folder, reference = qwen
    requests = mixed_requests(is_biased=False, max_tokens=24)
    with noting_passes(VOCAB) as passes:
        core = speculating(folder, kv_cache_tokens=208, **SMALL)
        answers = core.run(requests)
        stats = core.stats()
        assert stats.preemptions
        run_checked(core, passes, reference, [each for each in requests if "stop_token_ids" not in each[1]], every=9)
    assert_same_answers(answers, Core(folder, speculate=0).run(requests))
    assert_some_accepted(stats)


def test_padding_to_the_sizes_of_graphs_changes_no_draft(qwen, monkeypatch):
    """A replay calls what was recorded again, on the same memory."""
    folder, reference = qwen
    recorder = mock.Mock(record=lambda run: ([mock.Mock(replay=run)], run()))
    monkeypatch.setattr(paged_head, "Recorder", lambda *_: recorder)
    monkeypatch.setattr(paged_head, "_fits_graphs", lambda decoder: True)
    requests = [(prompt_of(length, length), {"max_tokens": 9}) for length in (3, 19, 50)]
    with noting_passes(VOCAB) as passes:
        run_checked(speculating(folder, **SMALL), passes, reference, requests, every=4)


def test_answers_are_unchanged_under_grammars_and_penalties(qwen):
    requests = ruled_requests(is_biased=False, max_tokens=30)[1::2]
    core = speculating(qwen[0], **SMALL)
    assert_same_answers(core.run(requests), Core(qwen[0], speculate=0).run(requests))
    assert core.stats().accepted_tokens


@pytest.mark.parametrize(("name", "shared", "hit"), [("glm", 32, 16), ("glm", 33, 32), ("qwen", 200, 128)])
def test_a_prefix_hit_needs_the_token_after_its_last_page_too(request, name, shared, hit):
    folder, reference = request.getfixturevalue(name)
    first, second = (prompt_of(shared, 1) + [ending] * 30 for ending in (1, 2))
    with noting_passes(VOCAB) as passes:
        core = speculating(folder, **SMALL)
        core.generate(first, max_tokens=1)
        [answer] = run_checked(core, passes, reference, [(second, {"max_tokens": 5})])
    assert core.stats().prefix_hit_tokens == hit
    assert answer.tokens == Core(folder, speculate=0).generate(second, max_tokens=5).tokens


def test_keys_of_an_answer_come_back_from_the_host_cache(glm):
    folder, reference = glm
    with noting_passes(VOCAB) as passes:
        core = speculating(folder, kv_cache_tokens=96, max_context=96, host_cache_mib=4, **SMALL)
        answer = core.generate(PROMPT, max_tokens=30)
        core.generate(prompt_of(90, 5), max_tokens=1)
        run_checked(core, passes, reference, [(PROMPT + answer.tokens, {"max_tokens": 5})])
    assert core.stats().host_hit_tokens == 48


def test_the_head_reads_the_states_of_the_adapted_model(tmp_path):
    reference = write_with_mtp(tmp_path, CONFIGS["qwen3.5"])
    adapted = write_adapter(reference.model, tmp_path / "lora", target_modules=["q_proj", "down_proj"])
    with noting_passes(VOCAB) as passes:
        core = speculating(tmp_path, adapter_api=True, **SMALL)
        settings = {"max_tokens": 6, "adapter": core.load_adapter(tmp_path / "lora")}
        run_checked(core, passes, Reference(adapted.get_base_model(), reference.head), [(PROMPT, settings)])


@pytest.mark.parametrize(("name", "ranks"), [("qwen", 2), ("glm", 3)])
def test_ranks_divide_the_head(request, name, ranks):
    folder, reference = request.getfixturevalue(name)
    slots, barrier = [None] * ranks, threading.Barrier(ranks, timeout=60)
    queues = {rank: SimpleQueue() for rank in range(1, ranks)}
    keys = SMALL | {"kv_cache_tokens": 256}

    def follow(rank):
        load = Load(ModelConfig(model=folder, device="cpu", **keys), folder, trust="none")
        runner, _ = startup.start_runner(load, lambda _: None, ThreadGroup(rank, slots, barrier))
        for step in iter(queues[rank].get, None):
            runner.forward(step)
            runner.sample(step)

    def tell(step):
        for queue in queues.values():
            queue.put(step)

    requests = [(prompt_of(60), {"max_tokens": 8}), (PROMPT, {"max_tokens": 8, "temperature": 1.0, "seed": 1})]
    with noting_passes(VOCAB) as passes, ThreadPoolExecutor(ranks) as pool:
        followers = [pool.submit(follow, rank) for rank in queues]
        try:
            core = speculating(folder, group=ThreadGroup(0, slots, barrier), tell_followers=tell, **keys)
            answers = run_checked(core, passes, reference, requests, every=2)
        finally:
            tell(None)
        for follower in followers:
            follower.result()
    assert_same_answers(answers, Core(folder, speculate=0).run(requests))


def test_a_head_is_rounded_as_its_model_is(qwen):
    folder, reference = qwen
    with noting_passes(VOCAB) as passes:
        core = speculating(folder, quantization="int8", **SMALL)
        passes.clear()
        answer = core.generate(PROMPT, max_tokens=6)
    assert max(errors_of(passes, reference, [PROMPT + answer.tokens])) < 0.03
    plain = Core(folder, quantization="int8", speculate=0)
    assert answer.tokens == plain.generate(PROMPT, max_tokens=6).tokens
    tensors = load_file(folder / "model.safetensors")
    dense = sum(each.nbytes for name, each in tensors.items() if name.startswith(("mtp.", "lm_head")))
    assert core.ready.weight_bytes - plain.ready.weight_bytes < dense / 3


@pytest.mark.skipif(not NEWER.is_dir(), reason="needs the checkpoints in ../shared")
def test_a_dense_head_that_a_quantizers_settings_do_not_name(tmp_path):
    shutil.copytree(NEWER / "ct-qwen3_5_moe-w4a16", tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    write_with_mtp(tmp_path / "dense", json.loads((tmp_path / "config.json").read_text())["text_config"])
    dense = load_file(tmp_path / "dense" / "model.safetensors")
    edit_tensors(tmp_path, {name: each.bfloat16() for name, each in dense.items() if name.startswith("mtp.")})
    prompt, keys = [1, 2, 3, 4], {"kv_cache_dtype": "fp8"}
    core = speculating(tmp_path, **SMALL, **keys)
    answer = core.generate(prompt, max_tokens=8)
    assert core.loop.runner.draft_head and core.stats().drafted_tokens
    assert answer.tokens == Core(tmp_path, speculate=0, **keys).generate(prompt, max_tokens=8).tokens


@pytest.mark.parametrize("name", ["qwen", "glm"])
@pytest.mark.parametrize("keys", [{"speculate": 0}, {"proposer": "ngram"}])
def test_its_memory_is_planned_and_taken_only_where_it_drafts(request, name, keys):
    folder, _ = request.getfixturevalue(name)
    with_head, without = Core(folder, max_batch_size=1).ready, Core(folder, max_batch_size=1, **keys).ready
    assert with_head.weight_bytes > without.weight_bytes
    assert with_head.kv_bytes_per_token > without.kv_bytes_per_token
    for ready, [rank] in ((with_head, planned(folder).ranks), (without, planned(folder, **keys).ranks)):
        assert (rank.weights, rank.kv_bytes_per_token) == (ready.weight_bytes, ready.kv_bytes_per_token)


@pytest.mark.parametrize(
    ("keys", "spare"),
    [
        ({"max_context": 256, "host_cache_mib": 4, "adapter_api": True}, 0),
        ({"quantization": "int8", "speculate": 2}, 0),
        ({"kv_cache_tokens": None}, 2**18),  # which would only cut the context, but too far
    ],
)
def test_a_model_with_no_room_for_its_head_starts_without_it(glm, caplog, keys, spare):
    weights = []
    paged_head_for = paged_head.PagedHead.__init__

    def note_weights(head, decoder, *others):
        parts = (decoder.draft_head.head, decoder.vocabulary.for_drafts)
        weights.extend(weakref.ref(part) for part in parts if part)
        paged_head_for(head, decoder, *others)

    with (
        mock.patch.object(paged_head.PagedHead, "__init__", note_weights),
        mock.patch.object(memory, "_spare_host_bytes", lambda *_: spare if any(each() for each in weights) else 2**30),
    ):
        core = Core(glm[0], **keys)
    assert "The MTP head is left out" in caplog.text and "context is cut" not in caplog.text
    plain = Core(glm[0], **keys | {"speculate": 0})
    assert core.loop.runner.most_drafts == keys.get("speculate", 0)  # by lookup
    assert (core.ready.weight_bytes, core.ready.max_context) == (plain.ready.weight_bytes, plain.ready.max_context)
    assert core.generate(PROMPT, max_tokens=4).tokens == plain.generate(PROMPT, max_tokens=4).tokens


def test_a_plan_counts_the_heads_logits_for_its_drafts_and_not_for_a_whole_step(tmp_path):
    write_with_mtp(tmp_path, CONFIGS["glm4-moe"] | {"vocab_size": 16384})

    def workspace(**keys):
        config = ModelConfig(model=tmp_path, quantization="int8", max_batch_size=1024, **keys)
        [rank] = Planner(config, Machine(CARDS["h100"]), *open_model(tmp_path, config)).plan().ranks
        return rank.workspace

    def for_longer_steps(**keys):
        return workspace(max_step_tokens=8192, **keys) - workspace(max_step_tokens=4096, **keys)

    assert 0 < for_longer_steps() <= 1.1 * for_longer_steps(speculate=0)


def test_a_plan_refuses_no_model_for_its_heads_sake(glm):
    def planner(**keys):
        config = ModelConfig(model=glm[0], **keys)
        return Planner(config, Machine(CARDS["l4"]), *open_model(glm[0], config))

    keys = {"kv_cache_tokens": planner(speculate=0).sizing.fitting_blocks(0.9) * 16}
    tight, plain = planner(**keys), planner(speculate=0, **keys)
    assert tight.refusal() is None and tight.need.least == plain.need.least
    assert tight.plan().fits and tight.plan() == replace(plain.plan(), leaves_out_head=True)
    assert any("not by the MTP head" in line for line in as_lines(Outcome(tight.plan())))


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (None, "config.json names an MTP head, but the files lack it"),
        ({"mtp.norm.weight": None}, "mtp.norm.weight is missing"),
        ({"mtp.fc.weight": torch.ones(180, 180, dtype=torch.uint8)}, "mtp.fc.weight is torch.uint8"),
        ({"mtp.fc.weight_scale": torch.ones(1)}, "mtp.fc.weight_scale has no place"),
    ],
)
def test_the_model_starts_without_a_head_that_cannot_be_read(qwen, tmp_path, caplog, changes, said):
    shutil.copytree(qwen[0], tmp_path, dirs_exist_ok=True)
    names = [name for name in load_file(tmp_path / "model.safetensors") if name.startswith("mtp.")]
    edit_tensors(tmp_path, changes or dict.fromkeys(names))
    edit_config(tmp_path, mtp_num_hidden_layers=1)
    with caplog.at_level(logging.INFO, "smidgen"):
        core = Core(tmp_path, quantization="int4")
    assert said in caplog.text
    assert core.loop.runner.most_drafts == 0
    assert core.ready.weight_bytes == Core(tmp_path, quantization="int4", speculate=0).ready.weight_bytes
    assert len(core.generate(PROMPT, max_tokens=2).tokens) == 2
