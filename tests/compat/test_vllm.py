"""Starts that were written for vLLM and for KServe's runtimes of it, by parsing alone. tests/deploy runs one."""

import re
from pathlib import Path

import pytest

from compat.starts import flags_of, meaning, start_of
from compat.vllm_lines import HOPPER_YAML, LINES, RUNTIME
from smidgen.commands import serve
from smidgen.commands.flags import config_overrides
from smidgen.commands.main import main
from smidgen.compat.vllm import start, table
from smidgen.contracts.config import ModelConfig
from smidgen.errors import ConfigError
from smidgen.server.repository import read_models

GUIDE = (Path(__file__).parents[2] / "docs/guide/migrating.md").read_text().partition("\n## vLLM")[2].split("\n## ")[0]
AS_VLLM = "--http-port 8000 --grpc-port off"
OFFLOADING = '{"kv_connector": "OffloadingConnector", "kv_connector_extra_config": {"cpu_bytes_to_use": 10737418240}}'


@pytest.fixture(autouse=True)
def nothing_of_this_machine(monkeypatch, tmp_path):
    monkeypatch.delenv("SMIDGEN_HOST", raising=False)
    monkeypatch.setenv("INFERENCE_SERVICE_NAME", "service")
    monkeypatch.chdir(tmp_path)


def notes_of(line):
    return "\n".join(start_of(line).notes)


@pytest.mark.parametrize("line", LINES.values(), ids=LINES)
def test_real_command_lines(line):
    Path("Llama3.3_Hopper.yaml").write_text(HOPPER_YAML)
    flags = flags_of(line.words)
    configs, _ = read_models(flags.model_flag, flags.model_name, config_overrides(flags))
    assert configs == {line.name: ModelConfig(model=line.model, **line.keys)}
    assert flags.http_port == line.port


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max_model_len=32k --max-num-batched-tokens 2K", "--max-context 32000 --max-step-tokens 2048"),
        ("--max-model-len 25.6k --max-num-batched-tokens 1M", "--max-context 25600 --max-step-tokens 32768"),
        ("--max-model-len -1 --enforce-eager -O3 -cc.mode=3 --cudagraph-capture-sizes 1 2 4", ""),
        ("'--max-model-len 64'", "--max-context 64"),
        ("--max-model-len 64 --max-model-len 32", "--max-context 32"),
        ("--max-model-len 64 --max-context 32", "--max-context 32"),
        ("--max-context 32 --max-model-len 64 --gpu-memory-util 0.5", "--max-context 64 --memory-fraction 0.5"),
        ("-tp=2 -dp 3 -pp 1", "--tensor-parallel 2 --data-parallel 3"),
        ("-tp 2 -dp 4 -ep", "--tensor-parallel 8"),
        ("-dp 2 -dpl 2 --no-enable-expert-parallel", "--data-parallel 2"),
        ("--dtype half", "--dtype float16"),
        ("--kv-cache-dtype bfloat16 -q awq_marlin", "--quantization awq"),
        ("-q bitsandbytes --load-format bitsandbytes", "--quantization nf4"),
        ("--disable-prefix-caching", "--no-prefix-cache"),
        ("--enable-prefix-caching=False", "--no-prefix-cache"),
        ("--no_enable_prefix_caching --enable-prefix-caching", ""),
        ("--max-num-active-seqs 8 --max-num-seqs 64", "--max-batch-size 8"),
        ("--max-num-seqs 10240", "--max-batch-size 4096"),
        ("--num-gpu-blocks-override 10 --block-size 32", "--kv-cache-tokens 320"),
        ("--kv-offloading-size 1.5", "--host-cache-mib 1536"),
        (f"--kv-transfer-config '{OFFLOADING}'", "--host-cache-mib 10240"),
        ("--kv-transfer-config.kv_connector OffloadingConnector "
         "--kv-transfer-config.kv_connector_extra_config.cpu_bytes_to_use 2G", "--host-cache-mib 2048"),
        ("""-sc '{"method": "ngram"}' -sc.num_speculative_tokens 4""", "--speculate 4 --proposer ngram"),
        ("""--speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'""", "--speculate 2"),
        ("--spec-method eagle3 --spec-model o/d --spec-tokens 3", "--speculate 3 --draft-model o/d"),
        ("--spec-model o/8B-DFlash-b16 --spec-tokens 16", "--speculate 15 --draft-model o/8B-DFlash-b16"),
        ("--spec-model o/d --spec-tokens 2", "--speculate 2 --draft-model o/d"),
        ("""--enable-lora --lora-modules a=/a '{"name": "o/b", "path": "/b"}' --max-loras=2""",
         "--adapters a=/a --adapters o/b=/b --adapter-slots 2"),
        ("--served-model-name a b c", "--model-name a --aliases b --aliases c"),
        ("--default-chat-template-kwargs.enable_thinking false --default-chat-template-kwargs.tags+ a,b",
         """--chat-template-kwargs '{"enable_thinking": false, "tags": ["a", "b"]}'"""),
        ("""--generation-config vllm --override-generation-config '{"max_new_tokens": 9, "do_sample": true}'""",
         """--no-use-generation-config --sampling-defaults '{"max_tokens": 9}' --max-answer-tokens 9"""),
        ("--enable_grpc False", "--grpc-port off"),
        ("--ssl-certfile c --ssl-keyfile k --enable-ssl-refresh --shutdown-timeout 40",
         "--tls-cert c --tls-key k --drain-seconds 40"),
        ("--otlp-traces-endpoint http://o:4317 --collect-detailed-traces all", "--otlp-traces-endpoint http://o:4317"),
        ("--port 8081 --scheduling-policy priority", "--http-port 8081 --grpc-port 8082"),
        ("--model_revision r --tokenizer_revision r --max_length 64", "--revision r --max-context 64"),
    ],
)  # fmt: skip
def test_their_flags_mean_ours(theirs, ours):
    assert meaning(f"serve a/b {theirs}") == meaning(f"serve a/b {ours}")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("vllm serve a/b", f"a/b --model-name a/b {AS_VLLM} --public-metrics"),
        ("vllm serve --enforce-eager a/b --no-public-metrics", f"a/b --model-name a/b {AS_VLLM}"),
        ("PORT=81 NUM_SHARD=2 SMIDGEN_IN_IMAGE=1 a/b", f"a/b --model-name a/b {AS_VLLM}"),
        ("--model /m --served-model-name m", f"/m --model-name m {AS_VLLM}"),
        ("--port 81 --model a/b --grpc-port 82", "a/b --model-name a/b --http-port 81 --grpc-port 82"),
        ("--model_name=m --dtype=half", "--model-dir /mnt/models --model-name m --dtype float16"),
        ("--model_name=m --model_id=a/b", "a/b --model-name m"),
        (f"{RUNTIME} --model=/mnt/models/a --shutdown-timeout 9 --served-model-name service m",
         "/mnt/models/a --model-name service --aliases m --host 0.0.0.0 --log-format json --drain-seconds 9"),
        ("VLLM_ALLOW_RUNTIME_LORA_UPDATING=True VLLM_LORA_RESOLVER_CACHE_DIR=/loras serve a/b --enable-lora",
         "a/b --adapter-api --adapter-sources /loras"),
    ],
)  # fmt: skip
def test_whole_starts(theirs, ours):
    assert meaning(theirs) == meaning(f"serve {ours}")


def test_our_own_bitsandbytes_still_means_a_stored_checkpoint():
    assert meaning("serve a/b --quantization bitsandbytes")["quantization"] == "bitsandbytes"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_file_gives_way_to_the_command_line(encoding):
    lines = [
        "model: c/d",
        "max_model_len: 8K",
        "tensor-parallel-size: 2",
        "enable-prefix-caching: false",
        "chat-template:",
        "",
        "speculative-config:",
        "\tmethod: ngram",
        "\tnum_speculative_tokens: 3",
        "served-model-name: [x, y]",
    ]
    Path("c.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    ours = f"--max-context 8192 --no-prefix-cache --speculate 3 --proposer ngram --model-name x --aliases y {AS_VLLM}"
    assert meaning("--config=c.yaml") == meaning(f"serve c/d --tensor-parallel 2 {ours}")
    assert meaning("vllm serve a/b -tp 4 --config c.yaml") == meaning(
        f"serve a/b --public-metrics --tensor-parallel 4 {ours}"
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("api-key: hunter: 1", "c.yaml, line 1: not valid YAML"),
        ("api-key: *hunter", "c.yaml, line 1: not valid YAML"),
        ("api-key: !hunter", "c.yaml, line 1: not valid YAML"),
        ("api-key:", "api-key is empty in c.yaml"),
        ("api_key: []", "api_key is empty in c.yaml"),
        ("api-key: [k, -hunter]", "a key that begins with a dash"),
        ("- port", "must hold lines of"),
        ("max-model-length: 9", "did you mean --max-model-len"),
    ],
)
def test_a_wrong_config_file(text, cause):
    Path("c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=cause) as error:
        start_of("vllm serve a/b --config c.yaml")
    assert "hunter" not in str(error.value)


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("vllm serve a/b --api-key hunter1 hunter2", "hunter1\nhunter2"),
        ("serve a/b --api-key hunter1 hunter2", "hunter1\nhunter2"),
        ("serve --api-key hunter1 a/b", "hunter1"),
        ("VLLM_API_KEY=hunter1 vllm serve a/b --api-key hunter2", "hunter2"),
        ("VLLM_API_KEY=hunter1 serve a/b", "hunter1"),
        (f"VLLM_API_KEY=hunter1 {RUNTIME}", "hunter1"),
        ("VLLM_API_KEY=hunter1 vllm serve a/b --api-key-file f --hf-token hunter2", None),
    ],
)
def test_a_key_guards_the_server_and_stays_out_of_the_log(line, key):
    start = start_of(line)
    assert start.is_translated and start.variables.get("SMIDGEN_API_KEY") == key
    assert "hunter" not in str([start.arguments, start.notes])
    assert flags_of(line).public_metrics == ("vllm" in line.lower())


@pytest.mark.parametrize("line", ["serve a/b", "--model a/b", "--model-id a/b"])
@pytest.mark.parametrize("theirs", ["ours", "other", ""])
def test_our_own_key_overrides_vllms_and_still_guards_the_metrics(line, theirs):
    line = f"SMIDGEN_API_KEY=ours VLLM_API_KEY={theirs} {line}"
    assert "SMIDGEN_API_KEY" not in start_of(line).variables and not flags_of(line).public_metrics
    assert "VLLM_API_KEY has no effect: the keys are those of SMIDGEN_API_KEY" in notes_of(line)


def test_variables(tmp_path, monkeypatch):
    line = "CUDA_VISIBLE_DEVICES=4,5,6 vllm serve a/b --device-ids 2,0 --hf-token t --download-dir /d"
    assert start_of(line).variables == {"CUDA_VISIBLE_DEVICES": "6,4", "HF_TOKEN": "t", "HF_HUB_CACHE": "/d"}
    notes = notes_of("VLLM_CPU_KVCACHE_SPACE=1 VLLM_PORT=tcp://10.0.0.1:80 VLLM_SERVICE_HOST=10.0.0.1 vllm serve a/b")
    assert notes == "VLLM_CPU_KVCACHE_SPACE has no effect: it tunes vLLM"
    monkeypatch.setattr(start, "IMAGE_CACHE", str(tmp_path))
    assert start_of("HF_HOME=/data a/b").variables == {"HF_HUB_CACHE": str(tmp_path)}
    assert start_of("HF_HOME=/elsewhere a/b").variables == {}


@pytest.mark.parametrize(
    "flags",
    [
        "--spec-method eagle --spec-model o/d --spec-tokens 3",
        "--spec-model google/gemma-4-31B-it-assistant --spec-tokens 3",
    ],
)
def test_a_head_of_another_kind_is_left_out_and_the_log_says_so(flags):
    assert meaning(f"serve a/b {flags}") == meaning("serve a/b")
    [note] = start_of(f"serve a/b {flags}").notes
    assert re.search("by (eagle is not supported|mtp is supported only).* served without it", note)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--limit-mm-per-prompt.image 4", "--max-images 4"),
        ("--limit-mm-per-prompt image=4,video=0", "--max-images 4"),
        ("""--limit-mm-per-prompt '{"image": {"count": 0, "width": 512}}'""", "--text-only"),
        ("--allowed-media-domains a.test b.test", "--image-hosts a.test --image-hosts b.test"),
        ("--mm-processor-kwargs.max_pixels 1048576", "--max-image-tokens 1024"),
        ("""--mm-processor-kwargs '{"size": {"longest_edge": 1048576}}'""", "--max-image-tokens 1024"),
        ("--mm-processor-kwargs.max_soft_tokens 560", "--max-image-tokens 560"),
    ],
)
def test_flags_for_images(theirs, ours):
    assert meaning(f"serve a/b {theirs}") == meaning(f"serve a/b {ours}")


def test_a_multimodal_model_starts_and_the_log_says_what_is_not_served():
    assert "audio and video are always refused" in notes_of("a/b --limit-mm-per-prompt.video 4")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a/b -pp 2", "-pp: not supported as '2': use the same GPUs by tensor parallelism; it may be 1"),
        ("a/b --runner draft", "--runner: not supported as 'draft'"),
        ("a/b --hf-overrides.rope_theta 5", "--hf-overrides: .* download the model .* into its config.json"),
        ("a/b --tokenizer c/d", "--tokenizer: not supported where it differs from model"),
        ("a/b --ssl-cert-reqs 2", "client certificates are not checked"),
        ("a/b --middleware auth.Check", "it might guard the server"),
        ("a/b --headless", "--headless: not supported: --ray-address"),
        ("a/b -dp 16 -dpl 8", "-dpl: not supported where it differs"),
        ("a/b --kv_transfer_config.kv_connector NixlConnector", "not supported with NixlConnector"),
        ("a/b --kv-transfer-config {x}", "--kv-transfer-config: must be a JSON object, and '{x}' is no JSON"),
        ("a/b --kv-cache-dtype fp8_e5m2", "--kv-cache-dtype: kv_cache_dtype must be one of auto, fp8"),
        ("a/b --max-model-len 1.5K", "--max-model-len: must be a whole number"),
        ("a/b -tp many", "-tp: tensor_parallel must be a whole number"),
        ("a/b --max-model-len --enforce-eager", "--max-model-len needs a value"),
        ("a/b --enforce-eager=maybe", "--enforce-eager is a switch"),
        ("a/b --lora-modules sql", "each must be NAME=PATH"),
        ("a/b --override-generation-config.top_p 2", "sampling_defaults: top_p must be"),
        ("a/b --max-modle-len 9", "--max-modle-len is a flag of neither .* did you mean --max-model-len"),
        ("a/b --config absent.yaml", "cannot read absent.yaml"),
        ("a/b --api-key ''", "--api-key: the key is empty"),
        ("a/b --api-key k --api-key-file f", "conflict"),
        ("VLLM_API_KEY= a/b", "VLLM_API_KEY: the key is empty"),
        ("a/b --api-key k '#l'", "none may begin with #"),
        ("VLLM_USE_MODELSCOPE=true a/b", "VLLM_USE_MODELSCOPE: not supported"),
        ("CUDA_VISIBLE_DEVICES=3 a/b --device-ids 3", "there is no device 3"),
        ("vllm serve --port 80", "no model is named"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(line, cause):
    with pytest.raises(ConfigError, match=cause):
        start_of(line)


def test_nothing_is_dropped_in_silence():
    """Whatever an argument does not change, it gets a note or an error for."""
    for name, arity in table.ARITIES.items():
        try:
            effect = table.effect_of(name, {name: {"switch": True, "one": "2", "many": ["2"]}[arity]})
        except ConfigError as error:
            assert str(error).startswith(("not supported", "must be", "each must be")), name
        else:
            assert effect.settings or effect.note.startswith("has no effect: "), name
            assert {key for key in effect.settings if key.islower()} <= serve.flag_names(), name


def test_kserves_pod_reads_the_version_from_the_last_word(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["vllm", "--version"])
    assert capsys.readouterr().out.split()[-1] == "0.36.0"


def test_the_guides_table_is_true():
    rows = re.findall(r"^\| `(-[^`]+)` \| `(--[^`]+)` \|", GUIDE, re.M)
    assert len(rows) >= 12
    for theirs, ours in rows:
        assert meaning(f"serve a/b {theirs}") == meaning(f"serve a/b {ours}") != meaning("serve a/b")


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ("--runner pooling", {"task": "pool"}),
        ("--task rerank --score-tokens Yes", {"task": "rerank", "score_tokens": ("Yes",)}),
        ("--runner pooling --convert embed --hf-overrides.is_matryoshka true", {"task": "embed"}),
        ("--task text_embedding --pooler-config.pooling_type MEAN", {"task": "embed", "pooling": "mean"}),
        (
            """--runner pooling --hf-overrides '{"architectures": ["Qwen3ForSequenceClassification"],"""
            """"classifier_from_token": ["no", "yes"], "is_original_qwen3_reranker": true}'""",
            {"task": "rerank", "score_tokens": ("no", "yes")},
        ),
    ],
)
def test_the_flags_of_a_model_that_pools(flags, keys):
    assert meaning(f"vllm serve a/b {flags}").items() >= keys.items()
