"""That the benchmark runs and reports. What it measures is not judged here."""

import json
import subprocess
import sys

import pytest

from smidgen.commands.main import main


@pytest.mark.slow
def test_random_weights_as_json():
    flags = "--shape tiny --act-order --zero-points --batch 1 2 --offline 3 --runs 1 --device cpu --json"
    run = subprocess.run([sys.executable, "-m", "smidgen", "bench", *flags.split()], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert (report["model"]["quantization"], report["model"]["fallbacks"]) == ("gptq", [])
    assert report["model"]["weight_bytes"] <= 1.1 * report["model"]["disk_bytes"]
    assert report["logprob_gap"] < 1e-4
    assert report["offline"]["requests"] == 3
    assert report["decode"]["2"].keys() >= {"tokens_per_second", "first_token_ms", "inter_token_ms", "bandwidth_share"}


@pytest.mark.slow
def test_a_checkpoint_beside_transformers(tiny_llama, capsys):
    flags = "--batch 1 --runs 1 --device cpu --server-start --transformers"
    assert main(["bench", str(tiny_llama), *flags.split()]) == 0
    printed = capsys.readouterr().out
    assert all(label in printed for label in ("server, cold", "server, warm", "batch 1", "bfloat16"))


@pytest.mark.slow
def test_one_ranks_share(capsys):
    flags = "--shape tiny --act-order --first-rank-of 2 --runs 1 --device cpu --json"
    assert main(["bench", *flags.split()]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["logprob_gap"] < 1e-4
    assert report["token_ms"] > 0
    assert 0.9 < report["weight_bytes"] / report["even_share_bytes"] < 1.15


@pytest.mark.slow
def test_adapters_beside_the_bare_base(capsys):
    flags = "--shape tiny --lora-rank 4 --adapter-slots 2 --batch 2 --runs 1 --device cpu"
    assert main(["bench", *flags.split()]) == 0
    printed = capsys.readouterr().out
    assert all(label in printed for label in ("bare base", "with adapters", "loaded but unused", "host cache"))


@pytest.mark.slow
def test_streams_through_each_protocol(capsys, monkeypatch):
    monkeypatch.setattr("smidgen.bench.streams.STREAM_TOKENS", 128)
    assert main(["bench", *["--shape", "tiny", "--streams", "2", "--runs", "1", "--device", "cpu", "--json"]]) == 0
    assert list(json.loads(capsys.readouterr().out)) == ["bare engine", "gRPC", "OpenAI", "OpenAI, with a schema"]


def test_flags_for_random_weights_are_not_ignored_on_a_checkpoint(tiny_llama, capsys):
    assert main(["bench", str(tiny_llama), "--bits", "8"]) == 1
    assert "go with --shape" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--transformers", "needs an unquantized checkpoint"),
        ("--kernels --offline 8", "takes only"),
        ("--format nf4 --bits 8", "--bits does not go with --format nf4"),
    ],
)
def test_flags_that_cannot_apply_are_refused_before_any_timing(flags, cause, capsys):
    assert main(["bench", "--shape", "tiny", *flags.split()]) == 1
    assert cause in capsys.readouterr().err
