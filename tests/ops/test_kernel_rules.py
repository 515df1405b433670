"""Turning kernels off, forbidding fallbacks, and the cache of verdicts."""

import logging
import sys

import numba
import pytest
import torch

from smidgen import ConfigError, EngineError, ModelConfig
from smidgen.contracts import kernel_names
from smidgen.contracts.messages import Load
from smidgen.ops import (
    acceptance,
    activation,
    attention,
    experts,
    few_rows,
    fp8,
    fp8_experts,
    fp8_over_4_bits,
    gated_delta,
    head,
    linear,
    lora,
    mamba,
    mla,
    norm,
    qk_norm,
    sampling,
    selection,
    selector,
    self_test_cache,
)
from smidgen.ops.late_compiles import report_late_compiles
from smidgen.runner.startup import start_runner
from support.core import Core
from support.models import write_llama


def test_every_kernel_has_a_name_that_the_config_knows():
    modules = (
        acceptance,
        activation,
        attention,
        experts,
        few_rows,
        fp8,
        fp8_experts,
        fp8_over_4_bits,
        gated_delta,
        head,
        linear,
        lora,
        mamba,
        mla,
        norm,
        qk_norm,
        sampling,
    )
    values = [value for module in modules for value in vars(module).values()]
    operations = [value for value in values if isinstance(value, selection.Operation)]
    operations.remove(attention.ROPE_AND_ATTEND)  # it goes by the name of attention's Gluon kernel
    operations.remove(gated_delta.ABSORB)  # and this by that of the recurrence
    operations.remove(mamba.ABSORB)
    operations.append(mla.ATTEND_ABSORBED)  # of those by its name, only this has a Gluon kernel
    operations.remove(fp8_experts.FP8_EXPERT_MLP)
    assert {each.name: tuple(kernel.name for kernel in each.kernels) for each in operations} == kernel_names.OPERATIONS


@pytest.mark.parametrize(
    ("names", "left"),
    [
        ("Attention, numba.norm triton.rope", {"rope", "sample", "activation", "dense_matmul"}),
        (["numba"], set()),
        ("all", set()),
    ],
)
def test_disabled_kernels_are_no_fallback(tiny_llama, caplog, names, left):
    ready = Core(tiny_llama, disable_kernels=names, strict_kernels=True).ready
    assert {operation for operation, kernel in ready.kernels.items() if kernel == "numba"} == left
    assert ready.fallbacks == []
    assert "numba.attention is turned off by disable_kernels" in caplog.text


def test_a_misspelt_kernel():
    with pytest.raises(ConfigError, match=r"unknown kernel 'triton\.atention'; did you mean 'triton\.attention'"):
        ModelConfig(model="a/b", disable_kernels=["triton.atention"])


def test_strict_kernels(tiny_llama, monkeypatch):
    monkeypatch.setattr("smidgen_kernels.activation.cpu_kernel.activate", lambda x, activation: x)
    with pytest.raises(EngineError, match=r"strict_kernels forbids a slower one\. numba\.activation .* Mismatch"):
        Core(tiny_llama, strict_kernels=True)


@pytest.fixture
def start(tiny_llama, tmp_path, monkeypatch):
    """Gives how many kernels were compared with their references."""
    monkeypatch.setenv("SMIDGEN_CACHE_DIR", str(tmp_path / "cache"))
    compared = []
    monkeypatch.setattr(selector, "self_test", lambda *test: compared.append(selection.self_test(*test)))

    def start(folder=tiny_llama, trust="all", **keys):
        compared.clear()
        config = ModelConfig(model=str(folder), device="cpu", kv_cache_tokens=512, max_context=64, **keys)
        assert start_runner(Load(config, folder, trust=trust), lambda progress: None)[1].fallbacks == []
        return len(compared)

    return start


def test_verdicts_stand_until_anything_changes(start, tmp_path, monkeypatch):
    everything = start()
    assert everything > 5 and start() == 0
    assert start(trust="faults") == start(max_step_tokens=100) == everything
    write_llama(tmp_path / "other", intermediate_size=128)
    assert start(tmp_path / "other") >= everything - 1

    (tmp_path / "more_source").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(self_test_cache, "_SOURCE_FOLDERS", (*self_test_cache._SOURCE_FOLDERS, "more_source"))
    changes = [
        lambda: (tmp_path / "more_source/kernel.py").write_text("edited"),
        lambda: monkeypatch.setattr(self_test_cache, "_hardware", lambda device: "another card or driver"),
        lambda: monkeypatch.setattr(self_test_cache.metadata, "version", lambda library: "99"),
        lambda: monkeypatch.setenv("DISABLE_MMA_V3", "1"),
        lambda: [path.write_text("[1") for path in tmp_path.glob("cache/verdicts/*")],
    ]
    for change in changes:
        change()
        assert (start(), start()) == (everything, 0)


def test_strict_kernels_tries_a_remembered_fault_again(start, tmp_path):
    start()
    [path] = tmp_path.glob("cache/verdicts/*")
    path.write_text('{"passed": [], "faults": {"numba.norm": "it once hung"}}')
    assert start(strict_kernels=True) > 0
    assert "hung" not in path.read_text()


def test_a_cache_that_cannot_be_written_is_said_once(start, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file")
    assert start() > 0
    assert caplog.text.count("set SMIDGEN_CACHE_DIR") == 1


def test_a_late_compile_is_reported(caplog, monkeypatch):
    monkeypatch.setattr("numba.core.event._registered", type(numba.core.event._registered)(list))
    monkeypatch.setitem(sys.modules, "triton", None)
    report_late_compiles()
    monkeypatch.setitem(globals(), "__name__", "smidgen_kernels.made_up")
    numba.njit(lambda x: x + 1)(torch.zeros(1).numpy())
    [(_, level, text)] = caplog.record_tuples
    assert level == logging.ERROR and "compiled while serving" in text and "<lambda>" in text
