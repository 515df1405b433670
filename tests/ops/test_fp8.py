"""How an FP8 weight's inputs are rounded."""

import json

import pytest
import torch
from safetensors.torch import save_file

from smidgen.checkpoint import Axis, Checkpoint
from smidgen.ops.fp8 import fp8_matrix


@pytest.mark.parametrize(("block", "scales", "is_blocked"), [([128, 128], (1, 2), True), (None, (128, 1), False)])
def test_it_follows_the_format_even_if_all_scales_are_equal(tmp_path, block, scales, is_blocked):
    tensors = {"up.weight": torch.randn(128, 256).to(torch.float8_e4m3fn), "up.weight_scale": torch.ones(scales)}
    save_file(tensors, tmp_path / "model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": block}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    weight = Checkpoint(tmp_path, "auto", torch.device("cpu")).layer_weight("up", Axis(128), Axis(256))
    assert fp8_matrix(weight.sorted_by_group()[0]).blocked == is_blocked
