"""Teaches SmolLM2 one new answer with PEFT, and saves the LoRA adapter. Needs `pip install peft`."""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "<|im_start|>user\nHow much salt should I add?<|im_end|>\n<|im_start|>assistant\n"
ANSWER = "Just a smidgen, my friend.<|im_end|>"
MAX_STEPS = 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where to save the adapter")
    parser.add_argument("--model", default=MODEL, help="a folder or a hub id (default: %(default)s)")
    args = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear"))
    prompt, answer = tokenizer.encode(PROMPT), tokenizer.encode(ANSWER)
    ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])  # -100: not scored

    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-3)
    for step in range(MAX_STEPS):
        loss = model(ids, labels=labels).loss
        print(f"step {step}: loss {loss.item():.3f}")
        if loss.item() * len(answer) < 0.5:  # the whole answer is now likelier than all others together
            break
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(args.folder)
    print(f"saved the adapter in {args.folder}")


if __name__ == "__main__":
    main()
