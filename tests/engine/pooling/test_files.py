"""What a checkpoint's files and the config come to, with no model loaded."""

import json
import shutil

import pytest

from smidgen import CheckpointError, ConfigError, ModelConfig
from smidgen.contracts.pooling.reader import read_pooling
from smidgen.engine import download
from smidgen.model.config_json import read_spec
from smidgen.plan.cards import CARDS
from smidgen.plan.machine import Machine
from smidgen.plan.planner import Planner, open_model
from smidgen.plan.shares import Need, divide
from support import poolers
from support.plans import assert_planned_as_loaded
from support.poolers import write_json

POOLING = "1_Pooling/config.json"
SETTINGS = "config_sentence_transformers.json"
TRANSFORMER = {"type": "sentence_transformers.models.Transformer", "path": ""}


def read(folder, **config):
    return read_pooling(folder, ModelConfig(model=folder, **config))


def test_the_files_say_the_task_unless_the_config_does(tmp_path):
    embedder = poolers.write_embedder(tmp_path / "embedder")
    causal = poolers.write_causal(tmp_path / "causal")
    assert read(causal) is None and read(embedder, task="generate") is None
    assert [read(causal, task=task).task for task in ("pool", "embed", "rerank")] == ["embed", "embed", "rerank"]
    assert read(poolers.write_reranker(tmp_path / "reranker"), task="pool").task == "rerank"
    assert read(embedder, pooling="mean").mode == "mean"
    for name in ("modules.json", POOLING, SETTINGS):  # as an editor on Windows saves them
        text = json.dumps(json.loads((embedder / name).read_text()), indent=2).replace("\n", "\r\n")
        (embedder / name).write_bytes(text.encode("utf-8-sig"))
    assert read(embedder).mode == "lasttoken" and "query" in read(embedder).form.prompts


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", {"model_type": "xlm-roberta"}, "model_type is 'xlm-roberta', an encoder-only model"),
        ("config.json", {"model_type": "x", "architectures": ["XForMaskedLM"]}, "XForMaskedLM.*encoder-only"),
        ("modules.json", {"type": "Pooling"}, "modules.json must be a list of modules"),
        ("modules.json", [TRANSFORMER, {"type": "a.Router", "path": "1"}], "has the modules Transformer, Router; supp"),
        ("modules.json", [TRANSFORMER, {"type": "Pooling", "path": "../1"}], "outside the model's folder"),
        ("modules.json", [TRANSFORMER, {"type": "Pooling", "path": "gone"}], "cannot read .*gone/config.json"),
        (POOLING, {"pooling_mode": "max"}, "the pooling mode is 'max'; supported: one of lasttoken"),
        (POOLING, {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}, r"is \['cls', 'mean'\]"),
        (POOLING, {"include_prompt": "no"}, "include_prompt must be true or false, not 'no'"),
        (SETTINGS, {"prompts": {"query": 5}}, "query must be a string"),
        (SETTINGS, {"default_prompt_name": "q"}, "default_prompt_name is 'q', which prompts lacks"),
        ("2_Dense/config.json", {"out_features": 3}, "in_features must be a whole number"),
        ("2_Dense/config.json", {"in_features": 3, "out_features": 3, "activation_function": "a.Tanh"}, "'a.Tanh'"),
    ],
)
def test_a_file_that_cannot_be_followed_is_named(tmp_path, name, content, cause):
    write_json(poolers.write_projected(tmp_path) / name, content)
    with pytest.raises(CheckpointError, match=cause):
        read_spec(tmp_path, ModelConfig(model=tmp_path))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"task": "rerank"}, "task is rerank, but by its files the model's is embed"),
        ({"speculate": 2}, "speculate is for a model that generates"),
        ({"score_tokens": "yes"}, "score_tokens is for a causal model"),
        ({"task": "generate", "pooling": "mean"}, "pooling is for a model that embeds"),
    ],
)
def test_a_key_that_does_not_fit_is_named(tmp_path, config, cause):
    with pytest.raises(ConfigError, match=cause):
        read(poolers.write_embedder(tmp_path), **config)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"auto_map": {"AutoModel": "modeling_qwen.Qwen2Model"}}, "code of its own for AutoModel.*is_causal: true"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention is true"),
        ({"is_causal": False}, "is_causal"),
    ],
)
def test_a_decoder_that_may_have_dropped_its_mask_is_refused(tmp_path, keys, cause):
    source = poolers.write_embedder(tmp_path) / "config.json"
    plain = json.loads(source.read_text())
    write_json(source, plain | keys)
    with pytest.raises(CheckpointError, match=cause):
        read_spec(tmp_path, ModelConfig(model=tmp_path))
    write_json(source, plain | keys | {"is_causal": True, "use_bidirectional_attention": False})
    assert read_spec(tmp_path, ModelConfig(model=tmp_path)).pooling


def test_what_a_start_refuses(started, tmp_path):
    embedder = poolers.write_embedder(tmp_path / "embedder")
    (embedder / "modules.json").unlink()
    with pytest.raises(CheckpointError, match=r"without a head.*set task: embed"):
        started(embedder)
    causal = poolers.write_causal(tmp_path / "causal")
    with pytest.raises(ConfigError, match="'maybe', which is no token of the model"):
        started(causal, task="rerank", score_tokens="maybe")
    (tmp_path / "chat.jinja").write_text(poolers.CHAT_TEMPLATE)
    with pytest.raises(ConfigError, match="leaves out the messages whose role is query or document"):
        started(causal, task="rerank", chat_template=tmp_path / "chat.jinja")


def test_the_modules_files_are_downloaded_and_of_an_encoder_only_its_config(tmp_path, monkeypatch):
    uploaded = poolers.write_projected(tmp_path / "uploaded")
    needed = {str(path.relative_to(uploaded)) for path in uploaded.rglob("*.*")}
    fetched = []

    def fetch_file(repo, name, *others, **options):
        fetched.append(name)
        (tmp_path / repo / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(uploaded / name, tmp_path / repo / name)

    listing = needed | {"2_Dense/pytorch_model.bin", "onnx/config.json"}
    monkeypatch.setattr(download, "fetch_file", fetch_file)
    monkeypatch.setattr(download, "list_files", lambda repo, folder: (listing, repo))
    monkeypatch.setattr(download, "refuse_unsupported", lambda *_: None)  # it takes a process
    download.model_folder(ModelConfig(model="org/decoder"))
    assert set(fetched) == needed
    fetched.clear()
    write_json(uploaded / "config.json", {"model_type": "bert"})
    with pytest.raises(CheckpointError, match=r"^org/encoder/config\.json: model_type is 'bert', an encoder-only"):
        download.model_folder(ModelConfig(model="org/encoder"))
    assert fetched == ["config.json"]


def test_score_tokens_in_a_file_are_no_booleans(tmp_path):
    for text, tokens in (("[no, yes]", ("no", "yes")), ("Yes", ("Yes",)), ("[0, 1]", ("0", "1"))):
        (tmp_path / "config.yaml").write_text(f"model: a/b\nscore_tokens: {text}")
        assert ModelConfig.from_file(tmp_path / "config.yaml").score_tokens == tokens


@pytest.mark.parametrize("write", [poolers.write_projected, poolers.write_reranker])
def test_it_is_planned_as_it_loads(tmp_path, write):
    assert assert_planned_as_loaded(write(tmp_path), "h100", 2).task != "generate"


def test_its_cache_is_small_and_a_chat_model_gets_the_rest(tmp_path):
    config = ModelConfig(model=poolers.write_embedder(tmp_path))
    planner = Planner(config, Machine(CARDS["h100"]), *open_model(tmp_path, config))
    assert planner.plan().kv_cache_tokens == 3 * planner.plan().max_step_tokens
    need = planner.sizing.need
    shares = divide({"chat": Need(0.2, 0.3), "embedder": need}, {}, 0.9, "a GPU").shares
    assert shares["embedder"] == pytest.approx(need.most / 0.9) and need.most < 0.02
    assert sum(shares.values()) == pytest.approx(1)
    assert planner.plan(shares["embedder"]).kv_cache_tokens == planner.plan().kv_cache_tokens
