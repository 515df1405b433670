"""`smidgen plan` on the configs of real uploads. Most are cut to a few layers and experts."""

import json

import pytest

from smidgen.commands.main import main
from support.models import EXHAUSTIVE
from support.uploads import UPLOADS, copy_upload, write_hollow_weights

pytestmark = pytest.mark.skipif(not UPLOADS.is_dir(), reason="needs the real configs in ../shared")

NAMES = sorted(folder.name for folder in UPLOADS.glob("configs/*"))
EXPERTS = 24  # Nemotron's router chooses 22
# The most that a weight grows in memory. FP4's scales take 16 bits, an int4 group gains a zero point of 16, and each
# row of an FP8 block has its own scale.
GROWTH = {
    "bfloat16": 1.001,
    "float4 with groups of 16": 5 / 4.5,
    "float4 with groups of 32": 4.5 / 4.25,
    "int4 with groups of 32": 5 / 4.5,
    "float8 with groups of 128": 1 + 4 / 128,
    "float8 with a scale for each output": 1 + 4 / 128,
}
PADDING = 1.035  # of experts whose widths 128 does not divide


def planned(capsys, folder, *flags, gpu="h100"):
    status = main(["plan", str(folder), "--gpu", gpu, "--json", *flags])
    [plan] = json.loads(capsys.readouterr().out).values()
    assert status == (1 if plan["problem"] else 0)
    return plan


def most_growth(plan, keys):
    is_padded = (keys.get("moe_intermediate_size") or keys["intermediate_size"]) % 128
    return max(GROWTH[name] for name in plan["formats"]) * (PADDING if is_padded else 1)


def kv_values_per_token(keys):
    layers = keys["num_hidden_layers"]
    if "kv_lora_rank" in keys:
        return layers * (keys["kv_lora_rank"] + keys["qk_rope_head_dim"])
    kinds = keys.get("layer_types") or keys.get("layers_block_type") or keys.get("hybrid_override_pattern")
    kinds = list(kinds or "*" * layers)
    usual = keys["num_key_value_heads"] * keys.get("head_dim", keys["hidden_size"] // keys["num_attention_heads"])
    full = keys["num_global_key_value_heads"] * keys["global_head_dim"] if "global_head_dim" in keys else usual
    by_kind = {"full_attention": full} | dict.fromkeys(("sliding_attention", "attention", "*"), usual)
    return 2 * sum(by_kind.get(kind, 0) for kind in kinds)


def delta_net_slot_bytes(keys):
    """Of three layers: float32 matrices, and four positions of the convolution's inputs and of the gates."""
    heads = keys["linear_num_value_heads"]
    channels = (2 * keys["linear_num_key_heads"] + heads) * 128
    return 3 * (heads * 128 * 128 * 4 + 4 * (channels + 2 * heads) * 2)


@pytest.mark.parametrize("name", NAMES)
def test_weights_cache_and_state_follow_from_the_config(tmp_path, capsys, name):
    layers = 12 if "Nemotron" in name or "gemma" in name.lower() else 4  # enough for one of each kind
    keys = copy_upload(tmp_path / name, name, layers, EXPERTS)
    stored = write_hollow_weights(tmp_path / name)
    plan = planned(capsys, tmp_path / name, "--disable-kernels", "head_screen")  # which is a second copy of the head
    [rank] = plan["ranks"]
    assert plan["problem"] is None
    assert "torch" not in "".join(plan["kernels"].values())
    assert stored <= rank["weights"] < stored * most_growth(plan, keys)
    assert rank["kv_bytes_per_token"] == 2 * kv_values_per_token(keys)
    if "linear_num_key_heads" in keys:
        assert rank["recurrent_state"] == (plan["state_slots"] + 1) * delta_net_slot_bytes(keys)
    else:
        assert (rank["recurrent_state"] > 0) == ("ssm_state_size" in keys)
    assert 0.89 < rank["total"] / plan["device_bytes"] < 0.92
    assert plan["max_context"] == keys["max_position_embeddings"]
    if not keys.get("sliding_window"):
        assert plan["requests"]["4096"] == min(plan["max_batch_size"], plan["kv_cache_tokens"] // 4096)


@pytest.mark.skipif(not EXHAUSTIVE, reason="takes minutes: set SMIDGEN_TEST_EXHAUSTIVE=1")
@pytest.mark.parametrize("name", NAMES)
def test_whole_on_several_ranks(tmp_path, capsys, name):
    copy_upload(tmp_path / name, name)
    stored = write_hollow_weights(tmp_path / name)
    ranks = "16" if stored > 10**12 else "8"
    plan = planned(capsys, tmp_path / name, "--tensor-parallel", ranks, gpu="h200")
    assert plan["problem"] is None
    assert "torch" not in "".join(plan["kernels"].values())
    assert stored <= sum(rank["weights"] for rank in plan["ranks"]) < 1.3 * stored  # some are whole on every rank


def test_the_whole_27b_runs_no_more_requests_than_it_has_states_for(tmp_path, capsys):
    copy_upload(tmp_path / "27b", "Qwen--Qwen3.5-27B")
    write_hollow_weights(tmp_path / "27b")
    plan = planned(capsys, tmp_path / "27b", "--quantization", "int4")
    assert 100 < plan["requests"]["1024"] == plan["max_batch_size"] < plan["state_slots"]
    assert 144 < plan["ranks"][0]["recurrent_state"] / (plan["state_slots"] + 1) / 2**20 < 150
    assert plan["max_context"] == 262144


def test_the_whole_gpt_oss_120b_fits_one_h100_with_a_smaller_batch(tmp_path, capsys):
    copy_upload(tmp_path / "120b", "openai--gpt-oss-120b")
    write_hollow_weights(tmp_path / "120b")
    assert "max_batch_size: 256 and max_step_tokens: 2048" in planned(capsys, tmp_path / "120b")["advice"]
    plan = planned(capsys, tmp_path / "120b", "--max-batch-size", "256", "--max-step-tokens", "2048")
    assert plan["problem"] is None
    assert plan["max_context"] > 8192


def test_mixed_precision_on_three_ranks_with_an_fp8_cache(tmp_path, capsys):
    copy_upload(tmp_path / "35b", "nvidia--Qwen3.6-35B-A3B-NVFP4", layers=4, experts=EXPERTS)
    write_hollow_weights(tmp_path / "35b")
    plan = planned(capsys, tmp_path / "35b", "--tensor-parallel", "3", "--kv-cache-dtype", "fp8")
    assert plan["formats"] == ["float4 with groups of 16", "float8 with a scale for each output"]
    assert [rank["kv_bytes_per_token"] for rank in plan["ranks"]] == [2 * 256] * 3
    one_state = sum(rank["recurrent_state"] for rank in plan["ranks"]) // (plan["state_slots"] + 1)
    assert one_state == delta_net_slot_bytes({"linear_num_key_heads": 16, "linear_num_value_heads": 32})
