"""Tensors that are read ahead, in batches."""

import pytest
import torch
from safetensors.torch import save_file

from smidgen.checkpoint import read_ahead
from smidgen.checkpoint.tensors import Tensors
from smidgen.errors import CheckpointError

MODULES = [f"experts.{index}" for index in range(11)]
FP8 = torch.float8_e4m3fn


def stored(device):
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for module in MODULES:
        tensors[f"{module}.weight"] = torch.randn(3, 5, generator=generator).to(FP8)
        tensors[f"{module}.scales"] = torch.randn(3, 1, generator=generator).half()
        tensors[f"{module}.input_scale"] = torch.randn((), generator=generator)
        tensors[f"{module}.groups"] = torch.randint(9, (5,), generator=generator)
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def read_all(folder, tensors, device):
    save_file(tensors, folder / "model.safetensors")
    files = Tensors(folder, torch.device(device))
    found = {}
    for module, _ in zip(MODULES, files.reading_ahead([module] for module in MODULES), strict=True):
        for name in (name for name in tensors if name.startswith(f"{module}.")):
            assert name in files.unread
            found[name] = files.read(name, tensors[name].shape, [tensors[name].dtype])
    assert not files.unread
    return found


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("batch_bytes", [1, 80, 2**20])
def test_each_is_whole_and_holds_only_its_own_memory(tmp_path, monkeypatch, batch_bytes, device):
    monkeypatch.setattr(read_ahead, "_BATCH_BYTES", batch_bytes)
    tensors = stored(device)
    for name, found in read_all(tmp_path, tensors, device).items():
        assert torch.equal(found.float(), tensors[name].float())
        assert found.untyped_storage().nbytes() == found.nbytes


@pytest.mark.parametrize(("part", "bits"), [("weight", 0x7F), ("weight", 0xFF), ("scales", 0x7C)])
def test_the_tensor_with_a_nan_is_named(tmp_path, part, bits):
    tensors = stored("cpu")
    tensors[f"experts.7.{part}"].view(torch.uint8)[-1, -1] = bits
    with pytest.raises(CheckpointError, match=rf"experts\.7\.{part} holds NaN or infinity"):
        read_all(tmp_path, tensors, "cpu")


def test_a_wrong_shape_is_refused(tmp_path):
    save_file(stored("cpu"), tmp_path / "model.safetensors")
    files = Tensors(tmp_path, torch.device("cpu"))
    for _ in files.reading_ahead([MODULES]):
        with pytest.raises(CheckpointError, match=r"experts\.0\.scales has shape \[3, 1\]; expected \[4, 1\]"):
            files.read("experts.0.scales", (4, 1))
