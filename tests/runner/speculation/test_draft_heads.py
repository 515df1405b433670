"""EAGLE-3, DFlash and DSpark. A wrongly wired head gives no wrong text, so their own logits are checked too."""

import json
import os
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from smidgen import CheckpointError, ConfigError, ModelConfig
from smidgen.contracts.messages import Load
from smidgen.engine.engine import _check_draft_tokenizer
from smidgen.plan.machine import Machine
from smidgen.plan.planner import Planner, draft_metadata, open_model
from smidgen.runner import startup, timing
from smidgen.tools.bench.random_dflash import write_random_dflash
from support.adapters import write_adapter
from support.core import Core, prompt_of
from support.draft_heads import DRAFTS, MODEL, NAMES, PROMPT, WRITTEN, errors_of, noting_logits
from support.families import CONFIGS, write_model
from support.models import LIMITS, edit_config, edit_tensors, write_llama
from support.ranks import ThreadGroup
from support.speculation import assert_same_answers, mixed_requests, ruled_requests, speculating

SMALL = {"speculate": DRAFTS, "max_batch_size": 6, "max_step_tokens": 24}
KINDS = ["eagle3", "dflash", "dspark"]


@pytest.fixture(autouse=True)
def timed_once():
    """These workers draft whatever it costs."""
    with mock.patch.dict(timing._ROUNDS, cpu=1):
        yield


def copy_of(name, parent):
    return shutil.copytree(WRITTEN / name, parent / "head")


def planned(head, **keys):
    config = ModelConfig(model=MODEL, draft_model=head, **keys)
    spec, checkpoint = open_model(MODEL, config)
    return Planner(config, Machine(None), spec, checkpoint, draft_metadata(head, spec, config.tensor_parallel)).plan()


@pytest.mark.parametrize("name", NAMES)
def test_logits_equal_those_of_speculators_also_after_a_prefix_hit(name):
    with noting_logits() as noted:
        core = speculating(MODEL, WRITTEN / name, **SMALL)
        for hit in (0, 16):
            assert max(errors_of(core, noted, name)) < LIMITS["float32"]
            assert core.stats().prefix_hit_tokens == hit
    [rank] = planned(WRITTEN / name).ranks
    assert (rank.weights, rank.kv_bytes_per_token) == (core.ready.weight_bytes, core.ready.kv_bytes_per_token)


def test_dspark_as_its_authors_describe_it(tmp_path):
    head = copy_of("dspark", tmp_path)
    config = json.loads((head / "config.json").read_text())
    keys = {key: config[key] for key in ("block_size", "draft_vocab_size", "markov_rank", "mask_token_id")}
    keys |= {"architectures": ["Qwen3DSparkModel"], "target_layer_ids": [0, 3], "num_target_layers": 7}
    (head / "config.json").write_text(json.dumps(config["transformer_layer_config"] | keys))
    with noting_logits() as noted:
        assert max(errors_of(speculating(MODEL, head, **SMALL), noted, "dspark")) < LIMITS["float32"]


@pytest.fixture(scope="module")
def plain_answers():
    requests = (
        mixed_requests(is_biased=False, max_tokens=22)[1:4] + ruled_requests(is_biased=False, max_tokens=22)[1:6:2]
    )
    return requests, Core(MODEL).run(requests)


@pytest.mark.parametrize("name", KINDS)
def test_answers_are_unchanged_through_preemption_a_schema_and_penalties(name, plain_answers):
    requests, expected = plain_answers
    core = speculating(MODEL, WRITTEN / name, kv_cache_tokens=160, **SMALL)
    assert_same_answers(core.run(requests), expected)
    stats = core.stats()
    assert stats.preemptions and stats.prefix_hit_tokens
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


@pytest.mark.parametrize("name", ["eagle3-authors", "dflash-authors"])
def test_a_request_may_fill_the_context(name):
    core = speculating(MODEL, WRITTEN / name, max_context=48, **SMALL)
    assert core.generate(PROMPT, max_tokens=19).tokens == Core(MODEL).generate(PROMPT, max_tokens=19).tokens
    assert core.stats().drafted_tokens


@pytest.mark.parametrize("name", ["eagle3-qwen3", "dspark-rnn"])
def test_ranks_divide_the_head(name):
    slots, barrier, steps = [None] * 2, threading.Barrier(2, timeout=60), SimpleQueue()
    head, keys = WRITTEN / name, SMALL | {"kv_cache_tokens": 256, "tensor_parallel": 2}

    def follow():
        config = ModelConfig(model=MODEL, draft_model=head, device="cpu", **keys)
        load = Load(config, MODEL, trust="none", draft_folder=head)
        runner, _ = startup.start_runner(load, lambda _: None, ThreadGroup(1, slots, barrier))
        for step in iter(steps.get, None):
            runner.forward(step)
            runner.sample(step)

    with noting_logits() as noted, ThreadPoolExecutor(1) as pool:
        follower = pool.submit(follow)
        try:
            core = speculating(MODEL, head, group=ThreadGroup(0, slots, barrier), tell_followers=steps.put, **keys)
            assert max(errors_of(core, noted, name)) < LIMITS["float32"]
        finally:
            steps.put(None)
        follower.result()
    assert planned(head, tensor_parallel=2).ranks[0].weights == core.ready.weight_bytes


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3"])
def test_blocks_beside_recurrent_state_and_windows(tmp_path, family):
    write_model(tmp_path, CONFIGS[family])
    write_random_dflash(tmp_path / "head", json.loads((tmp_path / "config.json").read_text()), block=4)
    requests = [(prompt_of(length), {"max_tokens": 20, "temperature": 3.0, "seed": 1}) for length in (3, 45)]
    core = speculating(tmp_path, tmp_path / "head", **SMALL)
    assert_same_answers(core.run(requests), Core(tmp_path).run(requests))
    assert 0 < core.stats().accepted_tokens < core.stats().drafted_tokens


def test_an_adapter_changes_the_model_and_not_the_head(tmp_path):
    model = write_llama(tmp_path, hidden_size=64, num_hidden_layers=7)
    write_adapter(model, tmp_path / "lora", target_modules=["q_proj", "down_proj"])
    cores = speculating(tmp_path, WRITTEN / "dspark", adapter_api=True, **SMALL), Core(tmp_path, adapter_api=True)
    drafted, plain = (
        core.generate(PROMPT, max_tokens=8, adapter=core.load_adapter(tmp_path / "lora")) for core in cores
    )
    assert drafted.tokens == plain.tokens != cores[1].generate(PROMPT, max_tokens=8).tokens
    assert cores[0].stats().drafted_tokens


@pytest.mark.parametrize("name", ["eagle3", "dflash-authors", "dspark-gated"])
def test_a_head_is_rounded_as_its_model_is_and_planned_so(name):
    core = speculating(MODEL, WRITTEN / name, quantization="int8", **SMALL)
    plain = Core(MODEL, quantization="int8")
    assert core.generate(PROMPT, max_tokens=12).tokens == plain.generate(PROMPT, max_tokens=12).tokens
    assert planned(WRITTEN / name, quantization="int8").ranks[0].weights == core.ready.weight_bytes


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [
        ("eagle3-authors", {"hidden_size": 128}, "another model: its hidden_size is 128, and the model's is 64$"),
        ("eagle3", {"target_hidden_size": 32}, "its target_hidden_size is 32, and the model's is 64"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [2, 4, 8]}, r"layers \[2, 4, 8\], and the model has 7"),
        (
            "dflash-authors",
            {"vocab_size": 512, "num_target_layers": 36},
            "vocab_size is 512, and the model's is 256; its num_target_layers is 36, and the model's is 7",
        ),
        ("dspark", {"aux_hidden_state_layer_ids": [1, 2, 3]}, r"fc.weight has shape \[64, 128\]; expected \[64, 192\]"),
        ("dspark", {"markov_head_type": "other"}, "markov_head_type is 'other'"),
        ("dspark", {"markov_rank": 0}, "markov_w1.weight has no place"),
        ("dspark", {"mask_token_id": 256}, "mask_token_id is 256"),
        ("dspark", {"aux_hidden_state_layer_ids": None}, "target_layer_ids is missing"),
        ("dspark", {"dflash_config": [1]}, "must be a JSON object"),
        ("dflash", {"speculators_model_type": "dflash2"}, "kind dflash2, which is not supported: it needs conv"),
        ("dflash-authors", {"model_type": "gemma4_assistant"}, "gemma4_assistant.* the served model's own KV cache"),
        ("dflash-authors", {"model_type": "deepseek_v4"}, "model_type is 'deepseek_v4'; supported: llama, qwen3"),
        ("eagle3-authors", {"num_hidden_layers": 2}, "must have one layer"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_with_the_cause(tmp_path, name, changes, said):
    head = copy_of(name, tmp_path)
    edit_config(head, **changes)
    with pytest.raises((CheckpointError, ConfigError), match=f"^draft_model: .*{said}"):
        speculating(MODEL, head, **SMALL)


@pytest.mark.parametrize(("offsets", "said"), [(None, "is missing"), (torch.full((96,), 200), "must take each")])
def test_a_small_vocabulary_needs_its_map(tmp_path, offsets, said):
    head = copy_of("eagle3", tmp_path)
    edit_tensors(head, {"d2t": offsets})
    with pytest.raises(CheckpointError, match=f"^draft_model: .*d2t {said}"):
        speculating(MODEL, head, **SMALL)


def test_a_head_in_a_pickle_as_eagles_authors_publish_it(tmp_path):
    head = copy_of("eagle3-authors", tmp_path)
    torch.save(load_file(head / "model.safetensors"), head / "pytorch_model.bin")
    (head / "model.safetensors").unlink()
    with noting_logits() as noted:
        core = speculating(MODEL, head, **SMALL)
        assert max(errors_of(core, noted, "eagle3-authors")) < LIMITS["float32"]
    assert planned(head).ranks[0].weights == core.ready.weight_bytes
    for content, said in ((tmp_path, "holds more than tensors"), ({"state_dict": {}}, "only plain tensors")):
        torch.save(content, head / "pytorch_model.bin")
        with pytest.raises(CheckpointError, match=f"^draft_model: .*{said}"):
            speculating(MODEL, head, **SMALL)


@pytest.mark.parametrize("save", [torch.save, lambda content, path: path.write_bytes(pickle.dumps(content, 2))])
def test_a_pickle_runs_no_code(tmp_path, monkeypatch, save):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    head = copy_of("eagle3-authors", tmp_path)
    (head / "model.safetensors").unlink()
    save({"fc.weight": MakesAFolder()}, head / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="holds more than tensors"):
        planned(head)
    assert not (tmp_path / "made").exists()


def test_a_head_needs_no_tokenizer():
    assert not (WRITTEN / "eagle3" / "tokenizer.json").exists()
    assert _check_draft_tokenizer(mock.Mock(), WRITTEN / "eagle3") is None


def test_a_head_is_no_model():
    with pytest.raises(CheckpointError, match=r"a draft head \(eagle3\), not a model.* as draft_model"):
        Core(WRITTEN / "eagle3")
