"""The files of a repository for Triton's vLLM backend, read into configs."""

import json
import logging
import re

import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from smidgen import ConfigError, ModelConfig
from smidgen.compat import triton_config
from smidgen.server.repository import read_models

VLLM = 'backend: "vllm"\n'
CROWDED = """
# name: "other"
name: "chat"  backend: 'vllm'
max_batch_size: 0
model_transaction_policy { decoupled: True }
input [
  { name: "text_input" data_type: TYPE_STRING dims: [ 1 ] },
  { name: "stream", data_type: TYPE_BOOL, dims: 1, optional: true, reshape: { shape: [ ] } }
]
output: [ { name: "text_output" data_type: TYPE_STRING dims: [ -1 ] } ]
dynamic_batching { }
parameters: { key: "REPORT_CUSTOM_METRICS" value: { string_value: "true { [" } }
parameters [ { key: "a" value < string_value: "b" > }, { key: "c" value { string_value: "d" } } ]
model_warmup  # a comment
[ { name: "w" inputs { key: "text_input" value { data_type: TYPE_STRING dims: [1] zero_data: true } } } ]
instance_group [ { count: 2 kind: KIND_GPU gpus: [ 0, 1 ] } ]
"""
DRAFT = {"model": "o/d", "num_speculative_tokens": 2}
LOOKUP = {"method": "ngram", "num_speculative_tokens": 4}


def write_model(folder, pbtxt=VLLM, versions=(1,), adapters=None, **arguments):
    folder.mkdir(exist_ok=True)
    (folder / "config.pbtxt").write_text(pbtxt)
    for version in versions:
        (folder / str(version)).mkdir()
        (folder / f"{version}/model.json").write_text(json.dumps({"model": f"org/v{version}"} | arguments))
        if adapters is not None:
            (folder / f"{version}/multi_lora.json").write_text(json.dumps(adapters))
    return folder


@pytest.fixture
def read(tmp_path):
    def read(overrides=None, **files):
        return read_models(str(write_model(tmp_path / "chat", **files)), [], overrides or {})[0]["chat"]

    return read


def keys_of(config):
    return config.model_dump(exclude={"version"})


def test_engine_arguments_give_the_same_config_as_our_keys(read, caplog):
    caplog.set_level(logging.INFO)
    config = read(
        **{"revision": "r", "tokenizer": "org/v1", "dtype": "half", "quantization": "gptq_marlin"},
        **{"tensor_parallel_size": 2, "gpu_memory_utilization": 0.8, "max_model_len": 4096, "max_num_seqs": "32"},
        **{"max_num_batched_tokens": 131072, "enable_prefix_caching": "false", "num_gpu_blocks_override": 10},
        **{"block_size": 32, "enable_lora": "true", "max_loras": 3, "max_lora_rank": 16, "enforce_eager": "true"},
        **{"kv_cache_dtype": "auto", "pipeline_parallel_size": 1, "rope_scaling": None, "hf_token": "hf_secret"},
        adapters={"sql": "/loras/sql"},
    )
    expected = ModelConfig(
        **{"model": "org/v1", "revision": "r", "dtype": "float16", "quantization": "gptq", "tensor_parallel": 2},
        **{"memory_fraction": 0.8, "max_context": 4096, "max_batch_size": 32, "max_step_tokens": 32768},
        **{"prefix_cache": False, "kv_cache_tokens": 320, "adapter_slots": 3, "max_adapter_rank": 16},
        adapters={"sql": "/loras/sql"},
    )
    assert keys_of(config) == keys_of(expected)
    assert "enforce_eager has no effect" in caplog.text
    assert "takes it as HF_TOKEN" in caplog.text and "hf_secret" not in caplog.text


@pytest.mark.parametrize(
    ("arguments", "keys"),
    [
        ({"kv_cache_dtype": "fp8_e4m3"}, {"kv_cache_dtype": "fp8"}),
        ({"data_parallel_size": 2, "kv_offloading_size": 4}, {"data_parallel": 2, "host_cache_mib": 4096}),
        ({"served_model_name": ["a", "b"]}, {}),
        ({"speculative_config": LOOKUP | {"prompt_lookup_max": 3}}, {"speculate": 4, "proposer": "ngram"}),
        ({"speculative_model": "[ngram]", "num_speculative_tokens": "4"}, {"speculate": 4, "proposer": "ngram"}),
        ({"speculative_config": {"method": "qwen3_next_mtp", "num_speculative_tokens": 2}}, {"speculate": 2}),
        ({"speculative_config": DRAFT | {"method": "mtp", "model": "org/v1"}}, {"speculate": 2}),
        ({"speculative_config": DRAFT | {"model": "org/v1"}}, {"speculate": 2}),
        ({"speculative_config": DRAFT | {"method": "dspark"}}, {"speculate": 2, "draft_model": "o/d"}),
        ({"speculative_config": {"model": "o/EAGLE3-8B"}}, {"draft_model": "o/EAGLE3-8B"}),
        ({"speculative_config": DRAFT}, {"speculate": 2, "draft_model": "o/d"}),
        ({"speculative_model": "/eagle/d", "num_speculative_tokens": 2}, {"speculate": 2, "draft_model": "/eagle/d"}),
        ({"speculative_config": DRAFT | {"revision": "v2"}}, {"speculate": 2, "draft_model": "o/d@v2"}),
        ({"speculative_config": {"method": "medusa"}, "overrides": {"speculate": "0"}}, {"speculate": 0}),
    ],
)
def test_speculation_caches_and_replicas(read, caplog, arguments, keys):
    caplog.set_level(logging.INFO)
    assert keys_of(read(**arguments)) == keys_of(ModelConfig(model="org/v1", **keys))
    assert ("tunes vLLM's drafts: prompt_lookup_max" in caplog.text) == ("lookup_max" in str(arguments))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"speculative_config": {"method": "eagle3"}}, "speculation by eagle3 needs a model"),
        ({"speculative_config": {"method": "dflash", "model": "o/8B-DFlash2"}}, "by dflash2 is not supported"),
        ({"speculative_model": "o/EAGLE-8B", "num_speculative_tokens": 2}, "speculation by eagle is not supported"),
        ({"speculative_config": DRAFT | {"model": "o/8b-accelerator"}}, "by mlp_speculator is not supported"),
        ({"speculative_config": {"method": "ngram"}}, "speculation needs num_speculative_tokens"),
        ({"num_speculative_tokens": 2}, "speculation needs .* a model"),
        ({"speculative_config": LOOKUP | {"num_speculative_tokens": 99}}, "speculate must be .* 15"),
        ({"speculative_config": DRAFT, "speculative_model": "o/e"}, "speculative_model conflicts"),
        ({"speculative_config": "ngram"}, "speculative_config has no effect: must be a JSON object"),
    ],
)
def test_speculation_that_we_cannot_follow_is_left_out_with_a_warning(read, caplog, arguments, cause):
    assert keys_of(read(**arguments)) == keys_of(ModelConfig(model="org/v1"))
    assert re.search(f"WARNING .*{cause}.* served without it", caplog.text)


@pytest.mark.parametrize(
    "arguments",
    [
        {"reasoning_parser": "deepseek_r1", "enable_reasoning": True},
        {"reasoning_parser": "nano_v3", "reasoning_parser_plugin": "nano.py"},
        {"structured_outputs_config": {"reasoning_parser": "qwen3", "backend": "auto", "enable_in_reasoning": False}},
        {"tool_call_parser": "hermes", "enable_auto_tool_choice": "true"},
    ],
)
def test_parsers_need_not_be_named(read, caplog, arguments):
    caplog.set_level(logging.INFO)
    assert keys_of(read(**arguments)) == keys_of(ModelConfig(model="org/v1"))
    assert re.search("has no effect: .* recognised from (its|the chat) template", caplog.text)


def test_a_crowded_config_pbtxt(read, caplog):
    text_format.Parse(CROWDED, model_config_pb2.ModelConfig())  # Triton would read it
    caplog.set_level(logging.INFO)
    assert read(pbtxt=CROWDED).model == "org/v1"
    assert "without effect: dynamic_batching, model_warmup, parameters" in caplog.text
    assert "instance_group has no effect" in caplog.text


def test_each_of_tritons_fields_is_known():
    ours = {*triton_config.pb.ModelConfig.DESCRIPTOR.fields_by_name, *triton_config._NEEDLESS, *triton_config._REFUSED}
    assert ours == set(model_config_pb2.ModelConfig.DESCRIPTOR.fields_by_name)


@pytest.mark.parametrize(
    ("policy", "version", "warns"),
    [
        ("", 10, False),
        ("version_policy: { latest: { num_versions: 1 } }", 10, False),
        ("version_policy { latest { num_versions: 2 } }", 10, True),
        ("version_policy: { all: {} }", 10, True),
        ("version_policy: { specific: { versions: [2] } }", 2, False),
        ("version_policy: { specific: { versions: [2, 1] } }", 2, True),
    ],
)
def test_which_version_is_served(read, caplog, policy, version, warns):
    config = read(pbtxt=VLLM + policy, versions=(1, 2, 10, "011", "12.old"))
    assert (config.version, config.model) == (version, f"org/v{version}")
    assert ("a model has one version here" in caplog.text) == warns


@pytest.mark.parametrize("relative", [True, "True", False, "false"])
def test_a_path_is_relative_to_the_working_directory_unless_asked(read, tmp_path, relative):
    config = read(model="./weights", tokenizer="./weights", resolve_model_relative_to_config_file=relative)
    assert config.model == (str(tmp_path / "chat/1/weights") if relative in (True, "True") else "./weights")


def test_adapters_need_enable_lora(read, caplog):
    assert read(enable_lora="false", adapters={"sql": "/loras/sql"}).adapters == {}
    assert "multi_lora.json is not read" in caplog.text


@pytest.mark.parametrize(("stored", "key"), [(None, "nf4"), ({"load_in_8bit": True}, "bitsandbytes")])
def test_bitsandbytes_quantizes_what_is_not_quantized(read, tmp_path, stored, key):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": stored}))
    assert read(model=str(tmp_path), quantization="bitsandbytes", load_format="bitsandbytes").quantization == key


def test_a_flag_overrides_even_a_wrong_value(read):
    config = read({"tensor_parallel": "1", "dtype": "float32"}, tensor_parallel_size=4, dtype="int3")
    assert (config.tensor_parallel, config.dtype) == (1, "float32")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"pbtxt": 'backend: "python"'}, "is for Triton's 'python' backend"),
        ({"pbtxt": 'platform: "ensemble" ensemble_scheduling { step [ { model_version: -1 } ] }'}, "'ensemble'"),
        ({"pbtxt": ""}, "names no backend"),
        ({"pbtxt": VLLM + "instance_group [ {"}, "is not valid protobuf text"),
        ({"pbtxt": VLLM + "max_batch_size: ${size}"}, "is not valid protobuf text: 2:"),
        ({"pbtxt": VLLM + "x {" * 5000}, "is not valid protobuf text"),
        ({"pbtxt": VLLM + "verison_policy { all {} }"}, "did you mean 'version_policy'"),
        ({"pbtxt": VLLM + "sequence_batching { }"}, "sequence_batching is not supported"),
        ({"pbtxt": VLLM + "version_policy { specfic { versions: 1 } }"}, "one of latest, all and specific"),
        ({"pbtxt": VLLM + "version_policy { specific { version: 1 } }"}, "picks no version"),
        ({"pbtxt": VLLM + "version_policy { specific { versions: 2 } }"}, "version 2, which has no folder"),
        ({"versions": ()}, "has no numbered version"),
        ({"model": None}, "model.json: model is required"),
        ({"model": "a\0", "resolve_model_relative_to_config_file": True}, "model holds the character U.0000"),
        ({"max_model_length": 9}, "'max_model_length' is unknown.* did you mean 'max_model_len'"),
        ({"api_key": "k"}, "'api_key' is unknown"),
        ({"max_model_len": "long"}, "model.json: max_model_len: must be a whole number"),
        ({"quantization": "gguf"}, "quantization must be one of"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype must be one of auto, fp8, not 'fp8_e5m2'"),
        ({"rope_scaling": {"factor": 4}}, "rope_scaling: not supported"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size: not supported"),
        ({"structured_outputs_config": {"disable_any_whitespace": True}}, "disable_any_whitespace is not supported"),
        ({"structured_outputs_config": "auto"}, "structured_outputs_config: must be a JSON object"),
        ({"load_format": "dummy"}, "load_format: not supported"),
        ({"tokenizer": "org/other"}, "tokenizer: not supported where it differs from model"),
        ({"enable_lora": "maybe"}, "enable_lora: must be true or false"),
        ({"enable_lora": True}, "cannot read .*multi_lora.json"),
        ({"enable_lora": True, "adapters": {"sql": 1}}, "multi_lora.json: adapters must be"),
        ({"enable_lora": True, "adapters": ["sql"]}, "multi_lora.json must hold a JSON object"),
    ],
)
def test_what_is_refused(read, files, message):
    with pytest.raises(ConfigError, match=message):
        read(**files)


def test_a_repository_of_both_kinds(tmp_path):
    write_model(tmp_path / "triton")
    write_model(tmp_path / "renamed", VLLM + 'name: "old"')
    (write_model(tmp_path / "both") / "config.yaml").write_text("model: org/ours")
    configs, failures = read_models(str(tmp_path), [], {})
    assert {name: config.model for name, config in configs.items()} == {"both": "org/ours", "triton": "org/v1"}
    assert "name is 'old', but must be that of its folder" in str(failures["renamed"])
    assert list(read_models(str(tmp_path / "renamed"), [], {})[0]) == ["old"]  # as when mounted at /mnt/models
