"""Each family's log-probabilities after images are transformers'."""

import dataclasses
import json
import shutil
from unittest import mock

import pytest
from safetensors.torch import load_file

from smidgen.model.decoder import Decoder
from support import families
from support.image_core import ImageCore, on_two_ranks
from support.images import CONFIGS, change_json, photo
from support.models import edit_tensors
from support.mtp import write_with_mtp

WIDE, TALL, OTHER_WIDE = photo(70, 41), photo(30, 90, 1), photo(70, 41, 2)
TEXT = "A long enough text to fill a page, "
ONE_OF_EACH_KIND = ["qwen3.5", "qwen3-vl", "gemma3", "gemma4", "mistral3"]


def cases_for(tiny):
    image = tiny.placeholder
    return [
        (f"{TEXT}\n{image}What is it?", [WIDE]),
        (f"{image}{image} and {TEXT * 2}{image}", [TALL, OTHER_WIDE, WIDE]),
        (TEXT, []),
    ]


@pytest.mark.parametrize("family", CONFIGS)
def test_one_image_and_several_whole_and_from_the_cache(tiny, family):
    model = tiny(family)
    core = ImageCore(model, max_step_tokens=512)
    core.check(cases_for(model))
    assert core.encoded == 3
    # A recurrent state is kept only in a long prompt.
    long = (f"{model.placeholder}{TEXT * 7}", [WIDE])
    core.check([long])
    again = core.check([long, *cases_for(model)[:2]])
    assert again[0].num_cached_tokens >= 128
    assert all(answer.num_cached_tokens for answer in again) or family.startswith("qwen3.5")
    assert core.encoded == 3


@pytest.mark.parametrize("family", [*ONE_OF_EACH_KIND, "gemma4-small", "gemma4-unified"])
def test_in_small_chunks_on_two_ranks(tiny, family):
    with on_two_ranks(tiny(family), max_step_tokens=7, max_batch_size=3) as core:
        core.check(cases_for(tiny(family)))
        assert core.encoded == 3


@pytest.mark.parametrize("family", ["qwen3-vl", "gemma3"])
def test_two_images_of_one_size_share_no_page(tiny, family):
    core = ImageCore(tiny(family))
    prompt = f"{TEXT}{tiny(family).placeholder}{TEXT}"
    cached = [core.check([(prompt, [image])])[0].num_cached_tokens for image in (WIDE, OTHER_WIDE, WIDE)]
    assert cached[:2] == [0, 32] and cached[2] > 80


@pytest.mark.parametrize("family", ["qwen3-vl", "gemma3"])
def test_a_hit_that_ends_inside_an_image(tiny, family):
    core = ImageCore(tiny(family))
    prompt = f"{TEXT[:15]}{tiny(family).placeholder}"
    core.check([(prompt + TEXT, [WIDE])])
    [answer] = core.check([(prompt, [WIDE])])
    [image] = core.prompts.placed(core.prepared(prompt, [WIDE]))
    assert image.start < answer.num_cached_tokens < image.end


@pytest.mark.parametrize(("family", "tokens"), [("qwen3.5", 224), ("gemma3", 160)])
def test_a_preempted_request_encodes_again_what_the_cache_has_lost(tiny, family, tokens):
    model = tiny(family)
    core = ImageCore(model, kv_cache_tokens=tokens, image_cache_mib=0, prefix_cache=False, max_step_tokens=32)
    core.check([(model.placeholder * 2, [photo(60, 40, seed), WIDE]) for seed in range(3)], max_tokens=40)
    assert core.loop.scheduler.stats().preemptions and core.encoded > 6


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_prompts_that_take_turns_encode_their_images_once_though_the_cache_holds_one(tiny, device):
    model = tiny("qwen3-vl")
    dtype, tolerance = ("float32", 1e-4) if device == "cpu" else ("float16", 0.02)
    core = ImageCore(model, device=device, dtype=dtype, image_cache_mib=0, max_step_tokens=16)
    core.tenants = iter("abc")
    core.check([(model.placeholder, [photo(64, 64, seed)]) for seed in range(3)], tolerance)
    assert core.encoded == 3 and not core.encoder._cache._on_host


@pytest.mark.parametrize("has_draft_model", [False, True])
def test_drafts_after_images(tiny, has_draft_model):
    model = tiny("qwen3-vl")
    draft = {"draft_model": model.folder} if has_draft_model else {}
    core = ImageCore(model, speculate=3, always_draft=True, **draft)
    core.check(cases_for(model), max_tokens=24)
    assert core.loop.scheduler.stats().drafted_tokens


def test_an_mtp_head_drafts_after_images(tiny, tmp_path):
    model = dataclasses.replace(tiny("qwen3.5"), folder=shutil.copytree(tiny("qwen3.5").folder, tmp_path / "model"))
    write_with_mtp(tmp_path / "text", families.CONFIGS["qwen3.5"])
    tensors = load_file(tmp_path / "text" / "model.safetensors")
    edit_tensors(model.folder, {name: tensors[name] for name in tensors if name.startswith("mtp.")})
    text_config = json.loads((model.folder / "config.json").read_text())["text_config"]
    change_json(model.folder / "config.json", text_config=text_config | {"mtp_num_hidden_layers": 1})
    core = ImageCore(model, speculate=2, always_draft=True, max_step_tokens=40)
    core.check(cases_for(model), max_tokens=8)
    assert core.loop.runner.draft_head and core.loop.scheduler.stats().drafted_tokens


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3-vl", "gemma4"])
def test_on_a_gpu_an_image_needs_no_variant_that_a_self_test_missed(tiny, family):
    pytest.importorskip("triton")
    from support.dry_gpu import dry_h100

    model = tiny(family)  # first, since transformers cannot be imported beside a posing GPU
    with dry_h100() as variants:
        core = ImageCore(model, device="cuda", max_step_tokens=48, max_batch_size=2, disable_kernels="sample")
        tested = set(variants)
        answers = core.run([core.prepared(prompt, images) for prompt, images in cases_for(model)[:2]])
    assert [len(answer.token_ids) for answer in answers] == [4, 4] and core.loop.runner.model.uses_graphs
    assert variants == tested


@pytest.mark.gpu
@pytest.mark.parametrize("family", CONFIGS)
def test_on_the_gpu(tiny, family):
    model = tiny(family)
    dtype, tolerance = ("bfloat16", 0.15) if family.startswith("gemma") else ("float16", 0.02)
    core = ImageCore(model, device="cuda", dtype=dtype, max_step_tokens=48)
    assert core.loop.runner.model.uses_graphs
    with mock.patch.object(Decoder, "forward", autospec=True, side_effect=Decoder.forward) as launched:
        for _ in ("computed", "from the cache"):
            core.check(cases_for(model), tolerance)
    assert any(call.args[1].images for call in launched.call_args_list) == core.loop.ready.images.is_bidirectional
