"""That the benchmark runs and reports. What it measures is not judged here."""

import contextlib
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from rich.console import Console

from smidgen.commands.main import main
from smidgen.contracts.config import ModelConfig
from smidgen.tools.bench import peers, speculation, startup, streams
from smidgen.tools.bench.compared_models import COMPARED_MODELS
from smidgen.tools.bench.random_checkpoint import write_random_checkpoint
from smidgen.tools.bench.server_process import ready_server
from smidgen.tools.bench.shapes import SHAPES, Scheme
from smidgen.tools.bench.tables import print_chat_tasks, print_streams
from smidgen.tools.bench.traffic import clients
from smidgen.tools.bench.traffic import report as traffic
from smidgen.tools.bench.traffic.endpoint import Reply
from smidgen.tools.bench.traffic.figures import figures_of
from smidgen.tools.bench.traffic.workloads import WORKLOADS, Call, Workload, calls_by_client
from support.completions_mock import CompletionsMock
from support.core import Core
from support.worker_thread import run_workers_in_threads

STREAM_FIGURES = {"tokens_per_second", "stream_tokens_per_second", "first_token_ms", "p99_gap_ms"}


@pytest.fixture(autouse=True)
def in_small(monkeypatch):
    run_workers_in_threads(monkeypatch)
    monkeypatch.setattr(peers, "READ_BYTES", 1 << 20)
    monkeypatch.setattr(clients, "PROCESSES", 2)
    for module in ("workloads", "peers", "rank_share"):
        monkeypatch.setattr(f"smidgen.tools.bench.{module}.DECODE_TOKENS", 16)
    monkeypatch.setattr("smidgen.tools.bench.workloads.OFFLINE_TOKENS", 16)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The one `smidgen serve` of this file, on one layer of the tiny shape."""
    root = tmp_path_factory.mktemp("bench")
    write_random_checkpoint(root / "tiny", SHAPES["tiny"]._replace(layers=1), Scheme())
    config = ModelConfig(model=str(root / "tiny"), device="cpu", max_context=2048, strict_kernels=True)
    with ready_server(config, {"SMIDGEN_CACHE_DIR": str(root / "cache")}) as server:
        assert any((root / "cache").iterdir())
        yield server


@pytest.fixture
def starts(server, monkeypatch):
    """The config and the variables of each server that the command asks for. It gets the shared one."""
    asked = []

    @contextlib.contextmanager
    def shared_server(config, variables=None):
        assert (Path(config.model) / "config.json").exists()
        asked.append((config, variables))
        yield server

    for module in (startup, streams, traffic):
        monkeypatch.setattr(module, "ready_server", shared_server)
    return asked


@pytest.fixture
def small_workloads(monkeypatch):
    """Only `long` keeps its prompt, which is too long for the shared server."""
    monkeypatch.setattr(traffic, "WARM_UP", Workload(clients=2, requests=1, prompt=(16, 64), answer=(4, 8)))
    for name, workload in WORKLOADS.items():
        small = workload._replace(clients=min(workload.clients, 3), requests=2, prefix=workload.prefix // 40)
        small = small._replace(prompt=workload.prompt if name == "long" else (40, 60), answer=(20, 24))
        monkeypatch.setitem(WORKLOADS, name, small)


@pytest.fixture
def clients_in_threads(small_workloads, monkeypatch):
    def threads(count, mp_context, **options):
        return ThreadPoolExecutor(count, **options)

    monkeypatch.setattr(clients, "ProcessPoolExecutor", threads)
    monkeypatch.setattr(clients, "signal", SimpleNamespace(signal=lambda *_: None, SIGINT=None, SIG_DFL=None))


@pytest.fixture
def mock(clients_in_threads):
    with CompletionsMock() as mock:
        yield mock


def bench_url(capsys, url, flags=""):
    """The exit code, the report if there is one, and the errors."""
    code = main(["bench", "--url", url, "--runs", "1", "--json", *flags.split()])
    printed = capsys.readouterr()
    return code, json.loads(printed.out or "null"), printed.err


@pytest.mark.slow
def test_every_workload_on_a_url(server, small_workloads, capsys):
    """Smidgen reports cached tokens, so a second run that met the first one's prompts would fail."""
    code, report, errors = bench_url(capsys, f"http://127.0.0.1:{server.http_port}/v1", "--runs 2")
    assert code == 0, errors
    assert (report["model"], report["context"], report["token_ids_below"]) == ("bench", 2048, 1000)
    rows = report["workloads"]
    assert list(rows) == ["single", "sampled", "chat", "busy", "offline", "long", "rag", "agents"]
    assert rows.pop("long") == {"skipped": "it needs a context of 30,024 tokens, and the model has 2,048"}
    assert rows.pop("offline").keys() & STREAM_FIGURES == {"tokens_per_second"}
    assert all(row["tokens_per_second"] > 0 < row["first_token_ms"] for row in rows.values())


@pytest.mark.slow
def test_workloads_on_a_server_of_its_own(starts, clients_in_threads, capsys):
    assert main(["bench", "--shape", "tiny", "--runs", "1", "--max-batch-size", "7"]) == 0
    printed = capsys.readouterr().out
    assert all(label in printed for label in ("Smidgen on cpu, ready in", "single", "sampled"))
    assert "busy " not in printed
    [(config, _)] = starts
    assert (config.max_batch_size, config.strict_kernels) == (7, True)

    assert main(["bench", "--shape", "tiny", "--runs", "1", "--workloads", "long", "chat"]) == 1
    printed = capsys.readouterr()
    assert "long was skipped: it needs a context" in printed.out
    assert "long cannot run" in printed.err


@pytest.mark.parametrize(
    ("name", "requests", "prompt_tokens", "answer_tokens"),
    [
        ("single", 4, 512, 1024),
        ("sampled", 64, 8192, 16384),
        ("chat", 128, 127063, 33132),
        ("busy", 768, 387120, 189362),
        ("offline", 2048, 262144, 262144),
        ("long", 2, 60000, 256),
        ("rag", 24, 195584, 4628),
        ("agents", 192, 1190788, 24194),
    ],
)
def test_lengths_are_those_of_the_published_comparison(name, requests, prompt_tokens, answer_tokens):
    calls = [call for client in calls_by_client(name, WORKLOADS[name], "m", 100_000) for call in client]
    assert len(calls) == requests
    assert sum(call.prompt_tokens for call in calls) == prompt_tokens
    assert sum(call.answer_tokens for call in calls) == answer_tokens


def test_requests_share_only_their_own_runs_prefix(mock, capsys):
    for _ in range(2):
        assert bench_url(capsys, mock.url, "--workloads agents chat sampled offline --runs 2")[0] == 0
    timed = [body for body in mock.bodies if body["max_tokens"] > 16]
    agents = [body["prompt"] for body in timed if len(body["prompt"]) > 150]
    assert (len(timed), len(agents)) == (96, 24)
    assert len({tuple(prompt[:150]) for prompt in agents}) == 4
    assert len({tuple(body["prompt"][:8]) for body in timed}) == 4 + 72
    common = {"model": "m", "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    settings = [{key: body[key] for key in body.keys() - {"prompt", "max_tokens"}} for body in timed]
    assert settings.count(common | {"temperature": 0}) == 48
    assert settings.count(common | {"temperature": 0.8, "top_p": 0.95}) == 24
    assert settings.count({"model": "m", "ignore_eos": True, "stream": False, "temperature": 0}) == 24


def chunk(text, finish_reason=None):
    return f"data: {json.dumps({'choices': [{'text': text, 'finish_reason': finish_reason}]})}\n\n".encode()


def figures_of_streams(*streams):
    """Each is when it was sent and its reads, but for the last of its five tokens, which comes at 10 s."""
    ending = chunk("e", "length") + b'data: {"usage": {"prompt_tokens": 9, "completion_tokens": 5}}\n\ndata: [DONE]\n\n'
    exchanges = [(Call(b"", 9, 5), Reply(sent, [*reads, (10, ending)])) for sent, reads in streams]
    return figures_of(WORKLOADS["single"], exchanges)


def test_figures_are_medians_and_a_rate_over_the_whole_time():
    streams = [(0, [2, 3, 4, 5]), (1, [6, 7, 8, 9]), (2, [5, 7, 8, 9])]
    figures = figures_of_streams(*((sent, [(when, chunk("a")) for when in times]) for sent, times in streams))
    assert figures == {
        "tokens_per_second": 15 / 10,
        "first_token_ms": 3000,
        "stream_tokens_per_second": 4 / 5,
        "p99_gap_ms": 5000,
    }


def test_only_text_counts_as_the_first_token():
    reads = [(1, b": ping\n\n"), (2, chunk("")), (3, chunk("a")[:20]), (4, chunk("a")[20:])]
    assert figures_of_streams((0, [*reads, *((when, chunk("b")) for when in (5, 6, 7))]))["first_token_ms"] == 4000


def test_a_buffer_does_not_raise_a_streams_rate():
    figures = figures_of_streams((0, [(8, chunk("a") * 2), (9, chunk("b") * 2)]))
    assert figures["stream_tokens_per_second"] == 3 / 2
    assert figures_of_streams((0, [(9.999, chunk("abcd"))])).keys() == {"tokens_per_second", "first_token_ms"}


def test_doubtful_rows_are_marked(mock, monkeypatch, capsys):
    monkeypatch.setattr(traffic, "BUSY_CLIENT", 0)
    assert main(["bench", "--url", mock.url, "--workloads", "single"]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("single *", "came at once", "the server may be faster"))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("stops at EOS", "does not honour ignore_eos"),
        ("caps answers", "an answer has 5 tokens of 2"),
        ("cuts prompts", "tokens to 9"),
        ("has it cached", "32 tokens of a prompt came from a cache"),
        ("refuses", "status 400: the maximum context length is 48"),
        ("redirects", "status 307"),
        ("gives no usage", "its length cannot be checked"),
        ("ends early", "no finish_reason"),
        ("fails midway", "an answer failed: the engine died"),
        ("hangs up", "broke off"),
        ("does not stream", "has no stream"),
        ("hangs", "sent nothing for 2 s"),
    ],
)
def test_a_wrong_answer_leaves_its_row_without_figures(mock, fault, cause, capsys):
    mock.fault = fault
    code, report, errors = bench_url(capsys, mock.url, "--workloads chat" + " --timeout 2" * (fault == "hangs"))
    assert (code, list(report["workloads"]["chat"])) == (1, ["error"])
    assert cause in report["workloads"]["chat"]["error"]
    assert cause in errors


def test_other_workloads_run_after_a_failed_one(mock, capsys):
    mock.fault = "ends early"
    assert main(["bench", "--url", mock.url, "--workloads", "chat", "offline"]) == 1
    printed = capsys.readouterr().out
    assert "chat failed: an answer broke off" in printed
    assert "offline" in printed and "offline failed" not in printed


def test_a_context_that_fits_no_workload_is_an_error(mock, capsys):
    mock.models = [{"id": "m", "max_model_len": 40}]
    code, _, errors = bench_url(capsys, mock.url)
    assert code == 1
    assert "needs a context of 84 tokens, and the model has 40" in errors
    assert all(len(body["prompt"]) + body["max_tokens"] <= 40 for body in mock.bodies)


def test_an_api_key_is_asked_for_and_never_shown(mock, monkeypatch, capsys):
    mock.api_key = "the-right-key"
    monkeypatch.setenv("SMIDGEN_API_KEY", mock.api_key)  # a server's own, which is not sent
    assert "wants a key: give --api-key" in bench_url(capsys, mock.url)[2]
    code, _, errors = bench_url(capsys, mock.url, "--api-key a-wrong-key")
    assert code == 1
    assert "refuses this API key" in errors and "a-wrong-key" not in errors
    assert bench_url(capsys, mock.url, "--workloads single --api-key the-right-key")[0] == 0
    monkeypatch.setenv("SMIDGEN_BENCH_API_KEY", mock.api_key)
    assert bench_url(capsys, mock.url, "--workloads single")[0] == 0


def test_the_model_is_the_only_one_or_the_named_one(mock, capsys):
    mock.models = [{"id": "adapter", "parent": "m"}, {"id": "m"}]
    assert bench_url(capsys, f"{mock.url}/v1/completions", "--workloads single")[1]["model"] == "m"
    mock.models = [{"id": "m"}, {"id": "other"}]
    assert f"give --model-name: {mock.url}/v1/models lists m, other" in bench_url(capsys, mock.url)[2]
    assert "status 404: no such model" in bench_url(capsys, mock.url, "--model-name wrong")[2]
    mock.models = []
    assert bench_url(capsys, mock.url, "--workloads single --model-name m")[0] == 0


def test_prompts_keep_within_the_vocabulary(mock, capsys):
    mock.vocab_size = 49152
    code, report, _ = bench_url(capsys, mock.url, "--workloads chat")
    assert (code, report["token_ids_below"]) == (0, 32000)
    mock.vocab_size = 0
    assert "refuses a prompt of one token id" in bench_url(capsys, mock.url)[2]


def test_an_unreachable_server_is_named(capsys):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{held.getsockname()[1]}"
        code, report, errors = bench_url(capsys, url)
    assert (code, report) == (1, None)
    assert f"cannot reach {url}" in errors


@pytest.mark.parametrize("url", ["", "127.0.0.1:80", "ftp://127.0.0.1", "http://", "http://:x", "http://a:b@127.0.0.1"])
def test_a_wrong_url_is_refused(url, capsys):
    assert "--url must be like" in bench_url(capsys, url)[2]


@pytest.mark.parametrize("flags", ["--batch 1", "--streams 2", "--device cpu", "--format fp8", "--save folder"])
def test_a_url_takes_no_flag_of_a_local_model(mock, flags, capsys):
    assert "--url takes only" in bench_url(capsys, mock.url, flags)[2]


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPARED_MODELS)
def test_a_compared_model_is_saved_and_served(name, tmp_path, monkeypatch):
    model = COMPARED_MODELS[name]
    layer_types = model.config.get("layer_types", [])[-2:]
    small = {"num_hidden_layers": 2, "layer_types": layer_types, "vocab_size": 512, "max_position_embeddings": 4096}
    small |= {"hidden_size": 256, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    small |= {"num_experts": 8, "moe_intermediate_size": 128, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    small |= {"num_local_experts": 8, "n_routed_experts": 8}
    config = {key: small.get(key, value) for key, value in model.config.items()}
    monkeypatch.setitem(COMPARED_MODELS, name, model._replace(config=config))
    assert main(["bench", "--shape", name, "--save", str(tmp_path)]) == 0
    core = Core(tmp_path, max_batch_size=1)
    assert bool(core.loop.runner.draft_head) == name.startswith(("qwen3.5", "glm"))
    answer = core.generate([1, 2, 3], max_tokens=2)
    assert [logits.std().item() for logits in answer.logits] == pytest.approx([5, 5], rel=0.2)


def test_saving_overwrites_nothing(tmp_path, capsys):
    assert main(["bench", "--shape", "tiny", "--format", "fp8", "--save", str(tmp_path)]) == 0
    saved = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    assert len({path.stat().st_mode for path in saved}) == 1  # whoever can read the config can read the weights
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["architectures"] == ["LlamaForCausalLM"]  # by which vLLM chooses its code
    assert config["quantization_config"]["format"] == "float-quantized"
    for place, cause in ((tmp_path, "new or empty folder"), (tmp_path / "config.json", "cannot use")):
        assert main(["bench", "--shape", "tiny", "--save", str(place)]) == 1
        assert cause in capsys.readouterr().err
    assert {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()} == saved


@pytest.mark.slow
def test_random_weights_as_json(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("smidgen.tools.bench.workloads.DECODE_TOKENS", 64)  # so that few steps lack drafts
    flags = "--shape tiny --act-order --zero-points --batch 1 2 --offline 3 --runs 1 --device cpu --json"
    flags += f" --long-context 700 --verify-drafts 2 --max-batch-size 5 --plot {tmp_path}/plot.svg"
    assert main(["bench", *flags.split()]) == 0
    report = json.loads(capfd.readouterr().out)
    assert (report["model"]["quantization"], report["model"]["fallbacks"]) == ("gptq", [])
    assert report["model"]["weight_bytes"] <= 1.1 * report["model"]["disk_bytes"]
    assert report["logprob_gap"] < 1e-4
    assert report["offline"]["requests"] == 3
    assert report["decode"]["2"].keys() >= {"tokens_per_second", "first_token_ms", "inter_token_ms", "bandwidth_share"}
    assert list(report["decode"]) == ["1", "2", "4", "5"]
    labels = {text.text for text in ElementTree.parse(tmp_path / "plot.svg").findall(".//{*}text")}
    assert labels >= {"batch 1", "2", "4", "5"}
    step_bytes = report["model"]["step_weight_bytes"] + (700 + 32) * report["model"]["kv_bytes_per_token"]
    limit = report["long_context"]["limit_tokens_per_second"]
    assert limit == pytest.approx(report["read_bytes_per_second"] / step_bytes)
    assert 1.9 < report["verifying"]["drafts_per_step"] <= 2


@pytest.mark.slow
def test_a_checkpoint_beside_transformers(tiny_llama, starts, capsys):
    flags = "--batch 1 --runs 1 --device cpu --server-start --transformers"
    assert main(["bench", str(tiny_llama), *flags.split()]) == 0
    printed = capsys.readouterr().out
    assert all(label in printed for label in ("server, cold", "server, warm", "batch 1", "bfloat16"))
    cold, warm = starts
    assert cold == warm
    assert cold[1].keys() == {"TRITON_CACHE_DIR", "NUMBA_CACHE_DIR", "SMIDGEN_CACHE_DIR"}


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
def test_streams_through_each_protocol(starts, capsys, monkeypatch):
    monkeypatch.setattr("smidgen.tools.bench.streams.STREAM_TOKENS", 128)
    assert main(["bench", *["--shape", "tiny", "--streams", "2", "--runs", "1", "--device", "cpu", "--json"]]) == 0
    report = json.loads(capsys.readouterr().out)
    calls = [f"{api}, reasoning and a call" for api in ("chat", "Responses", "Messages")]
    assert list(report) == ["bare engine", "gRPC", "OpenAI", "OpenAI, with a schema", "chat, reasoning", *calls]
    print_streams(Console(width=200), report)
    assert f" {report[calls[0]]['front_microseconds_per_token']:.0f} " in capsys.readouterr().out


@pytest.fixture
def chat_tasks(tmp_path, monkeypatch):
    """The command, for a model that has a chat template, with short tasks."""
    write_random_checkpoint(tmp_path, SHAPES["tiny"], Scheme())
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    monkeypatch.setattr(speculation, "TASKS", {"editing": ["Say it again: again"], "free text": ["Hello", "Why?"]})
    monkeypatch.setattr(speculation, "ANSWER_TOKENS", 12)
    return ["bench", str(tmp_path), *["--chat-tasks", "--speculate", "3", "--runs", "2", "--device", "cpu"]]


@pytest.mark.slow
def test_chat_tasks_count_the_drafts_of_each_kind(chat_tasks, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(speculation, "Load", partial(speculation.Load, always_draft=True))
    assert main([*chat_tasks, "--draft-model", str(tmp_path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    for kind, answers in (("editing", 1), ("free text", 2)):
        row = report[kind]
        assert (row["tokens"], len(row["answers"]), len(row["speed_ratios"])) == (2 * answers * 12, answers, 2)
        assert 0 < row["accepted_tokens"] == row["drafted_tokens"] < row["tokens"]  # it is its own draft model
    print_chat_tasks(Console(width=200), report)
    assert "{accepted_tokens} of {drafted_tokens}".format(**report["editing"]) in capsys.readouterr().out


@pytest.mark.slow
def test_chat_tasks_fail_if_speculation_changes_an_answer(chat_tasks, monkeypatch, capsys):
    def take_wrongly(run, outputs):
        run.tokens += [token + bool(run.loop.runner.costs) for token in outputs.token_ids]

    monkeypatch.setattr(speculation._Run, "_take", take_wrongly)
    assert main(chat_tasks) == 1
    assert "speculation changed a greedy answer" in capsys.readouterr().err
    # FP8 rounding can change one too, so there they are only counted.
    assert main([*chat_tasks, "--kv-cache-dtype", "fp8", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["editing"]["changed_answers"] == 2


@pytest.mark.parametrize(
    ("flags", "cause"), [("", "needs --speculate"), ("--speculate 4", "--chat-tasks needs a chat model")]
)
def test_chat_tasks_say_what_they_need(chat_tasks, tmp_path, flags, cause, capsys):
    (tmp_path / "chat_template.jinja").unlink()
    assert main(["bench", str(tmp_path), "--chat-tasks", *flags.split()]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.gpu
def test_attention_beside_cudnn(capsys):
    assert main(["bench", "--shape", "1b", "--attention", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)["attention"]
    assert all(report[case][name] > 0 for case in ("prefill", "decode") for name in ("smidgen", "cudnn"))


def test_a_plot_without_matplotlib_is_refused_before_any_timing(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["bench", str(tmp_path / "no model"), "--plot", str(tmp_path / "plot.svg")]) == 1
    assert "smidgen[plot]" in capsys.readouterr().err


def test_a_failed_run_leaves_plots_as_they_were(tmp_path):
    (tmp_path / "old.svg").write_text("kept")
    for name in ("old.svg", "new.svg"):
        assert main(["bench", str(tmp_path / "no model"), "--plot", str(tmp_path / name)]) == 1
    assert [path.read_text() for path in tmp_path.glob("*.svg")] == ["kept"]


@pytest.mark.parametrize("flags", ["--adapters a=./b", "--draft-model a/b", "--ray-address auto"])
def test_trades_refuse_settings_that_they_would_not_use(tiny_llama, flags, capsys):
    assert main(["bench", str(tiny_llama), "--trades", *flags.split()]) == 1
    assert "--trades runs one rank" in capsys.readouterr().err


def test_flags_for_random_weights_are_not_ignored_on_a_checkpoint(tiny_llama, capsys):
    assert main(["bench", str(tiny_llama), "--bits", "8"]) == 1
    assert "go with --shape" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--transformers", "needs an unquantized checkpoint"),
        ("--kernels --offline 8", "takes only"),
        ("--kernels --fp8-activations --bits 8", "takes only"),
        ("--attention --long-context 500", "no workload but --kernels"),
        ("--attention --kv-cache-dtype fp8", "no model settings"),
        ("--chat-tasks --speculate 4", "a real chat model"),
        ("--trades", "a real model"),
        ("--verify-drafts 16", "at most 15"),
        ("--dflash", "goes with --shape and --verify-drafts"),
        ("--verify-drafts 4 --speculate 4", "no --speculate"),
        ("--first-rank-of 2 --draft-model a/b", "no --speculate"),
        ("--attention --runs 1", "--runs does not go with --attention"),
        ("--plot plot.png", "must end in .svg"),
        ("--plot no/such/folder/plot.svg", "cannot write no/such/folder/plot.svg: No such file"),
        ("--streams 2 --plot plot.svg", "no other workload"),
        ("--format nf4 --bits 8", "--bits does not go with --format nf4"),
        ("--workloads chat --batch 1", "no other measurement"),
        ("--api-key key", "go with --url"),
        ("--save folder --batch 1", "--save measures nothing"),
        ("--save folder --workloads single", "--save measures nothing"),
        ("--shape llama8b-w4 --format fp8", "do not go with llama8b-w4"),
        ("--shape qwen30b-a3b-fp8 --kernels", "do not go with qwen30b-a3b-fp8"),
    ],
)
def test_flags_that_cannot_apply_are_refused_before_any_timing(flags, cause, capsys):
    assert main(["bench", "--shape", "tiny", *flags.split()]) == 1
    assert cause in capsys.readouterr().err
