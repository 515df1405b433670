"""A matmul may add its layer's bias, but not where an adapter follows."""

import pytest
import torch

from support.adapters import write_adapter
from support.core import Core, prompt_of
from support.models import LIMITS, relative_error, write_llama


def test_dora_does_not_scale_a_bias(tmp_path):
    pytest.importorskip("peft")
    model = write_llama(tmp_path, attention_bias=True, mlp_bias=True)
    adapted = write_adapter(model, tmp_path / "dora", r=4, use_dora=True, target_modules="all-linear")
    core, prompt = Core(tmp_path, adapters={"any": "unused"}), prompt_of(6)
    logits = core.prompt_logits(prompt, adapter=core.load_adapter(tmp_path / "dora"))
    assert relative_error(logits, adapted(torch.tensor([prompt])).logits[0]) < LIMITS["float32"]
