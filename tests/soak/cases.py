"""A tiny model with adapters, and requests to it whose answers come from transformers and PEFT."""

import string
from dataclasses import dataclass, field, replace

import torch

from support.adapters import write_adapter
from support.models import write_llama

MODEL = "tiny"
_NEAR_TIE = 1e-3  # ten times what a schedule can move a logit in float32


@dataclass(frozen=True)
class Case:
    model: str
    prompt: str
    settings: dict
    tokens: list = field(default_factory=list)
    text: str = ""
    status: int = 200
    cause: str = ""  # words that its error must have


def write_models(folder, adapters, context):
    """Returns the flags that serve them, and the reference models by name. They write ASCII only, a byte a token."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    base = write_llama(folder / MODEL, max_position_embeddings=context, initializer_range=0.2, **sizes)
    base.lm_head.weight[128:] = 0
    base.save_pretrained(folder / MODEL)
    flags, models = [folder / MODEL, "--device", "cpu", "--dtype", "float32"], {MODEL: base}
    for number in range(adapters):
        name = f"adapter{number}"
        models[name] = write_adapter(base, folder / name, r=2 + number, lora_alpha=32, target_modules="all-linear")
        settings = folder / name / "adapter_config.json"
        settings.write_text(settings.read_text(), "utf-8-sig" if number % 2 else "utf-8")  # as Notepad saves it
        flags += ["--adapters", f"{name}={folder / name}"]
    return flags, models


def random_text(rng, length):
    return "".join(rng.choices(string.ascii_letters + " ", k=length))


def greedy_case(models, name, prompt, most):
    """Its answer ends before the first near tie, so it may be empty."""
    ids = torch.tensor([list(prompt.encode())])
    options = {"do_sample": False, "max_new_tokens": most, "output_logits": True, "return_dict_in_generate": True}
    tokens = []
    for logits in models[name].generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options).logits:
        best = logits[0].topk(2)
        if best.values[0] - best.values[1] < _NEAR_TIE:
            break
        tokens.append(int(best.indices[0]))
    return Case(name, prompt, {"temperature": 0, "max_tokens": len(tokens)}, tokens, bytes(tokens).decode())


def with_stop(case):
    """Stopped by a string from late in its answer."""
    stop = case.text[-3:-1]
    start = case.text.index(stop)
    settings = case.settings | {"stop": [stop, "never said"]}
    return replace(case, settings=settings, tokens=case.tokens[: start + len(stop)], text=case.text[:start])


def by_lora_name(case):
    return (
        case if case.model == MODEL else replace(case, model=MODEL, settings=case.settings | {"lora_name": case.model})
    )


def bad_cases(context):
    return [
        Case("absent", "a", {}, status=404, cause="no model 'absent'"),
        Case(MODEL, "", {}, status=400, cause="the prompt is empty"),
        Case(MODEL, "a" * context, {}, status=400, cause=f"max_context is {context}"),
        Case(MODEL, "a", {"max_tokens": context}, status=400, cause="max_tokens must be at most"),
        Case(MODEL, "a", {"temperature": -1}, status=400, cause="temperature must be"),
        Case(MODEL, "a", {"top_q": 1}, status=400, cause="unknown sampling setting 'top_q'"),
        Case(MODEL, "a", {"logit_bias": {"999": 1}}, status=400, cause="the token id 999"),
        Case(MODEL, "a", {"lora_name": "nobody"}, status=400, cause="'nobody'"),
    ]
