"""Speculation through the Engine, on real workers."""

import asyncio
import json
import re
import shutil

import pytest

from smidgen import CheckpointError, ConfigError, Delta, Engine, ModelConfig, Request, SamplingParams
from smidgen.engine.download import draft_config
from smidgen.engine.engine import _check_draft_tokenizer
from smidgen.engine.text.tokenizer import Tokenizer
from support.core import Core
from support.dense_adapters import assert_greedy

PROMPT = list(b"Once upon a time")
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 1, "max_tokens": 60}


@pytest.fixture(scope="module")
def engine(served):
    config = {"device": "cpu", "kv_cache_tokens": 1024, "max_batch_size": 2, "tensor_parallel": 2}
    engine = Engine(served.folder, speculate=4, draft_model=served.folder, **config)
    engine.always_draft = True
    with engine:
        yield engine


def test_two_ranks_give_several_tokens_a_step_each_with_its_logprobs(served, engine):
    answer = engine.generate(PROMPT, **GREEDY)
    assert_greedy(served.model, answer.token_ids, answer.logprobs, PROMPT)
    assert [list(top) for top in answer.top_logprobs] == [[token] for token in answer.token_ids]
    assert (len(answer.token_ids), answer.finish_reason) == (60, "length")
    stats = engine.stats()
    assert (stats.verifications, stats.drafted_tokens, stats.accepted_tokens, stats.pages_in_use) == (12, 47, 47, 0)
    assert engine.info.kv_bytes_per_token == 2 * 2048  # the draft model has a cache too


def test_a_stop_may_fall_anywhere_in_a_step(engine):
    whole = engine.generate(PROMPT, **GREEDY)
    tokens = whole.token_ids
    firsts = [at for at, token in enumerate(tokens) if token < 128 and tokens.index(token) == at]
    for at in (next(at for at in firsts if at % 5 == place) for place in range(5)):
        token = tokens[at]
        for stop in ({"stop": chr(token)}, {"stop_token_ids": [token]}):
            answer = engine.generate(PROMPT, **GREEDY | stop)
            assert (answer.token_ids, answer.finish_reason) == (whole.token_ids[: at + 1], "stop")
            assert answer.logprobs == pytest.approx(whole.logprobs[: at + 1], abs=1e-4)
            assert answer.text == whole.text[: whole.text.index(chr(token))]


def test_a_grammar_gets_its_own_masks_beside_a_request_with_drafts(served, engine):
    async def both():
        digits = {"structured_outputs": {"regex": "[0-9]{40}"}, "max_tokens": 50}
        streams = [
            engine.stream(Request(prompt_ids=PROMPT, sampling=SamplingParams(**each))) for each in (digits, GREEDY)
        ]
        firsts = [await anext(stream) for stream in streams]  # so that their steps overlap
        return [
            Delta.join([first] + [delta async for delta in rest]) for first, rest in zip(firsts, streams, strict=True)
        ]

    structured, free = asyncio.run(both())
    assert re.fullmatch("[0-9]{40}", structured.text)
    assert_greedy(served.model, free.token_ids, free.logprobs, PROMPT)


def test_a_draft_model_with_another_tokenizer_is_refused(served, tmp_path):
    path = shutil.copytree(served.draft, tmp_path / "draft") / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    tokenizer["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(ConfigError, match=r"another tokenizer than the model: 'a' has the id 97 in the model's and 98"):
        Engine(served.folder, speculate=2, draft_model=path.parent).start()


@pytest.mark.parametrize("content", ["a", "<|call|>"])
def test_an_id_may_be_an_added_token_in_one_tokenizer_alone(served, tmp_path, content):
    """A fine-tune makes a token of the vocabulary special, or renames a spare one."""
    path = shutil.copytree(served.draft, tmp_path / "draft") / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    tokenizer["model"]["vocab"][content] = token_id = tokenizer["model"]["vocab"].pop("a")
    tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": token_id, "content": content})
    path.write_text(json.dumps(tokenizer))
    assert Tokenizer(path.parent).added_ids[content] == token_id
    _check_draft_tokenizer(Tokenizer(served.folder), path.parent)
    _check_draft_tokenizer(Tokenizer(path.parent), served.folder)


def test_what_is_wrong_with_a_draft_model_is_said_under_its_key(served, tmp_path):
    with pytest.raises(ConfigError, match="draft_model is set, but speculate is 0"):
        Engine(served.folder, speculate=0, draft_model=served.draft).start()
    with pytest.raises(CheckpointError, match="draft_model: there is no folder"):
        Engine(served.folder, speculate=2, draft_model=tmp_path / "absent").start()
    with pytest.raises(CheckpointError, match=r"draft_model: .*config\.json"):
        Core(served.folder, speculate=2, draft_model=tmp_path)


@pytest.mark.parametrize(
    ("written", "model", "revision"),
    [("./small", "{here}/small", None), ("Owner/Small", "Owner/Small", None), ("a/b@refs/pr/1", "a/b", "refs/pr/1")],
)
def test_a_draft_model_is_a_folder_beside_the_file_or_a_hub_id(tmp_path, written, model, revision):
    (path := tmp_path / "config.yaml").write_text(f"model: a/large\nrevision: v2\nspeculate: 3\ndraft_model: {written}")
    draft = draft_config(ModelConfig.from_file(path))
    assert (draft.model, draft.revision) == (model.format(here=tmp_path.resolve()), revision)
