"""Random adapters, made and saved by PEFT."""

import copy
import json
import warnings
from pathlib import Path

import torch

from smidgen.messages import AdapterFiles


def write_adapter(model, folder, seed=None, saving=None, **lora_config):
    """Returns PEFT's model, over a copy of transformers' `model`. Without a seed, the folder's name decides it."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(int.from_bytes(Path(folder).name.encode(), "big") % (2**61 - 1) if seed is None else seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about tied weights and saved embeddings, which tests ask for
        adapted = get_peft_model(copy.deepcopy(model), LoraConfig(**{"task_type": "CAUSAL_LM"} | lora_config))
        for name, parameter in adapted.eval().requires_grad_(False).named_parameters():
            if "lora_magnitude_vector" in name:
                parameter *= 1 + 0.1 * torch.randn_like(parameter)
            elif "lora_" in name:
                parameter.normal_(std=0.05)
        adapted.peft_config["default"].base_model_name_or_path = None  # or PEFT would ask the hub about it
        adapted.save_pretrained(folder, **saving or {})
    return adapted


def adapter_files(folder):
    folder = Path(folder)
    is_pickle = not (folder / "adapter_model.safetensors").exists()
    weights = (folder / ("adapter_model.bin" if is_pickle else "adapter_model.safetensors")).read_bytes()
    return AdapterFiles(folder.name, json.loads((folder / "adapter_config.json").read_text()), weights, is_pickle)
