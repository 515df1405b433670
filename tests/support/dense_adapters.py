"""Adapters written straight to files, and checked against transformers with their product added to its weights."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

PROMPT = list(b"A prompt that is long enough to fill some pages of the cache, and so to be shared.")
SCORED = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "max_tokens": 4}


class DenseAdapters:
    """A seed stands for an adapter of the Llama in `folder`, and None for the bare model."""

    def __init__(self, folder):
        from transformers import LlamaForCausalLM

        self.model = LlamaForCausalLM.from_pretrained(folder).eval().requires_grad_(False)
        self.linears = {name: each.weight for name, each in self.model.named_modules() if name.endswith("_proj")}

    def matrices(self, seed, rank):
        generator = torch.Generator().manual_seed(seed)
        for name, weight in self.linears.items():
            shapes = (rank, weight.shape[1]), (weight.shape[0], rank)
            yield name, *(0.05 * torch.randn(shape, generator=generator) for shape in shapes)

    def write(self, folder, seed, rank=4, pickle=False, changes=None):
        (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
        tensors = {}
        for name, down, up in self.matrices(seed, rank):
            tensors |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
        save, suffix = (torch.save, "bin") if pickle else (save_file, "safetensors")
        save(tensors | (changes or {}), folder / f"adapter_model.{suffix}")
        targets = sorted({name.rpartition(".")[2] for name in self.linears})
        settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
        (folder / "adapter_config.json").write_text(json.dumps(settings))
        return folder

    def merged(self, seed, rank=4):
        """The model with that adapter, as a function of token ids."""
        matrices = [] if seed is None else self.matrices(seed, rank)
        merged = {f"{name}.weight": self.linears[name] + 2 * up @ down for name, down, up in matrices}
        return lambda ids: torch.func.functional_call(self.model, merged, ids)

    def assert_answer(self, seed, token_ids, logprobs, prompt=PROMPT, rank=4):
        assert_greedy(self.merged(seed, rank), token_ids, logprobs, prompt)


def assert_greedy(model, token_ids, logprobs, prompt=PROMPT):
    """Each token is the model's likeliest, with its probability."""
    assert token_ids
    logits = model(torch.tensor([prompt + token_ids[:-1]])).logits[0, len(prompt) - 1 :]
    expected = logits.log_softmax(-1)
    for wanted in (expected[range(len(token_ids)), token_ids], expected.max(-1).values):
        torch.testing.assert_close(torch.tensor(logprobs), wanted, atol=2e-4, rtol=0)
