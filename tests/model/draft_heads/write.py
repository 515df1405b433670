"""Writes this folder: a tiny model, random heads for it, and the logits that the `speculators` package gives them.

That package needs an older transformers than ours, and much else, so run this in an environment of its own:

    python -m venv /tmp/heads && /tmp/heads/bin/pip install speculators==0.9.0
    /tmp/heads/bin/python tests/model/draft_heads/write.py

A head whose name ends in "authors" has its authors' layout. The package's converter tells what that means.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from speculators import SpeculatorModel, SpeculatorModelConfig
from speculators.convert.dflash.converter import DFlashConverter
from speculators.convert.eagle.eagle3_converter import Eagle3Converter
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY = 256
DRAFT_VOCABULARY = 96
LAYERS = 7
PROMPT = 29
ANCHORS = 12  # the tokens of the answer from which drafts are kept
DRAFTS = 3
LOUD = [97, 98, 99, 100]  # nearly all that the model and its heads say, so that some drafts are right
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 64, "head_dim": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "rms_norm_eps": 1e-5, "max_position_embeddings": 512}


def layers(model_type, count, **others):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    return {"transformer_layer_config": SIZES | rope | {"model_type": model_type, "num_hidden_layers": count} | others}


def windows(size):
    return {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": size, "use_sliding_window": True}


EAGLE3 = {"speculators_model_type": "eagle3", "draft_vocab_size": DRAFT_VOCABULARY}
BLOCKS = {"draft_vocab_size": DRAFT_VOCABULARY, "mask_token_id": 250, "aux_hidden_state_layer_ids": [1, 4]}
DFLASH = BLOCKS | {"speculators_model_type": "dflash", "block_size": 4}
DSPARK = BLOCKS | {"speculators_model_type": "dspark", "block_size": 3, "markov_rank": 32} | layers("qwen3", 1)
HEADS = {
    "eagle3": EAGLE3
    | layers("llama", 1, attention_bias=True)
    | {"norm_before_residual": True, "norm_before_fc": True, "eagle_aux_hidden_state_layer_ids": [1, 3, 6]},
    "eagle3-qwen3": EAGLE3
    | layers("qwen3", 1)
    | {"fc_norm": True, "norm_output": True, "eagle_aux_hidden_state_layer_ids": [0, LAYERS]},
    "eagle3-authors": EAGLE3 | layers("llama", 1),
    "dflash": DFLASH | layers("qwen3", 2, **windows(9)) | {"sliding_window_non_causal": True},
    "dflash-causal": DFLASH | layers("llama", 2, **windows(64)),
    "dflash-authors": DFLASH | layers("qwen3", 2) | {"draft_vocab_size": VOCABULARY, "block_size": 6},
    "dspark": DSPARK,
    "dspark-gated": DSPARK | {"markov_head_type": "gated", "sample_from_anchor": False, "block_size": 4},
    "dspark-rnn": DSPARK | {"markov_head_type": "rnn", "draft_vocab_size": VOCABULARY},
}


def randomize(model):
    """To values that bfloat16 holds exactly."""
    for parameter in model.parameters():
        values = 1 + 0.2 * torch.randn_like(parameter) if parameter.dim() == 1 else 0.15 * torch.randn_like(parameter)
        parameter.copy_(values.bfloat16())


def write_model():
    model = LlamaForCausalLM(LlamaConfig(**SIZES, num_hidden_layers=LAYERS, eos_token_id=255))
    randomize(model)
    rows = model.lm_head.weight
    rows[LOUD] = 4 * torch.cat((rows[LOUD[:2]], -rows[LOUD[:2]]))
    model.bfloat16().save_pretrained("model")
    return LlamaForCausalLM.from_pretrained("model", dtype=torch.float32)


def write_head(name, keys):
    verifier = {"name_or_path": "model", "architectures": ["LlamaForCausalLM"]}
    proposal = {"proposal_type": "greedy", "speculative_tokens": DRAFTS}
    section = {"algorithm": keys["speculators_model_type"], "default_proposal_method": "greedy"}
    section |= {"proposal_methods": [proposal], "verifier": verifier}
    config = SpeculatorModelConfig.from_dict(keys | {"speculators_config": section})
    head = SpeculatorModel.registered_model_class_from_config(config)(config)
    randomize(head)
    if head.use_draft_vocab:
        chances = torch.rand(VOCABULARY).index_fill_(0, torch.tensor(LOUD), 2)
        tokens = chances.topk(DRAFT_VOCABULARY).indices.sort().values
        is_drafted = torch.isin(torch.arange(VOCABULARY), tokens)
        head.load_vocab_mappings(is_drafted, tokens - torch.arange(DRAFT_VOCABULARY))
        head.lm_head.weight.copy_(load_file("model/model.safetensors")["lm_head.weight"][tokens])
    head.bfloat16().save_pretrained(name)
    for path in Path(name).glob("*.py"):
        path.unlink()


def to_authors_layout(name, converted):
    folder = Path(name)
    tensors = load_file(folder / "model.safetensors")
    tensors.pop("embed_tokens.weight", None)
    config = SIZES | {"rope_theta": 500.0, "torch_dtype": "bfloat16"}
    if name.startswith("eagle3"):
        tensors = {key.replace("layers.0", "midlayer"): tensor for key, tensor in tensors.items()}
        config |= {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
        config |= {"draft_vocab_size": DRAFT_VOCABULARY}
        converter = Eagle3Converter()
    else:
        config |= {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "num_hidden_layers": 2}
        config |= {"block_size": 6, "num_target_layers": LAYERS}
        config |= {"dflash_config": {"mask_token_id": 250, "target_layer_ids": [1, 4]}}
        converter = DFlashConverter()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    converter.convert(folder, converted, "model", validate=False)


def load_head(folder):
    config = SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    head = SpeculatorModel.from_pretrained(folder, config=config, dtype=torch.float32).eval()
    if "embed_tokens.weight" not in load_file(Path(folder) / "model.safetensors"):
        # It borrows the model's if its own is NaN, but transformers leaves a missing tensor's memory as it was.
        head.embed_tokens.weight.fill_(torch.nan)
        head.load_verifier_weights()
    return head


def outputs_of(module, run):
    outputs = []
    hook = module.register_forward_hook(lambda _, inputs, output: outputs.append(output[0]))
    run()
    hook.remove()
    return outputs


def eagle3_logits(head, states, tokens, anchor, ahead):
    """It trains on text whose later tokens are given. Here those are its own drafts."""
    tokens = tokens[:, 1:]
    run = lambda: head(states[:, :-1], tokens, torch.zeros_like(tokens), ttt_steps=ahead + 1)  # noqa: E731
    return outputs_of(head.lm_head, run)[ahead][anchor - 1]


def block_logits(head, states, tokens, anchor, ahead):
    """The logits that its loss is taken of, for the one anchor that the mask allows."""
    module = __import__(type(head).__module__, fromlist=["compute_metrics"])
    seen = []
    module.compute_metrics = lambda logits, *_, **__: (seen.append(logits[0]), {})
    is_anchor = (torch.arange(tokens.shape[1]) == anchor)[None]
    head(states, tokens, is_anchor, states[..., :64], torch.zeros_like(tokens), max_anchors=1)
    return seen[0][ahead + (not head.config.sample_from_anchor)]


def draft_logits(head, all_states, tokens):
    """[anchors, drafts, draft vocabulary], of greedy drafts."""
    states = torch.cat([all_states[layer] for layer in head.target_layer_ids], -1)
    logits_of = eagle3_logits if head.config.speculators_model_type == "eagle3" else block_logits
    logits = []
    for anchor in range(PROMPT, PROMPT + ANCHORS):
        drafted = tokens.clone()
        for ahead in range(DRAFTS):
            logits.append(logits_of(head, states, drafted, anchor, ahead))
            best = logits[-1].argmax()
            drafted[0, anchor + 1 + ahead] = best + (head.d2t[best] if head.use_draft_vocab else 0)
    return torch.stack(logits).unflatten(0, (ANCHORS, DRAFTS))


@torch.no_grad()
def main():
    os.chdir(Path(__file__).parent)
    torch.manual_seed(0)
    model = write_model()
    length = PROMPT + ANCHORS + 8
    tokens = model.generate(torch.randint(250, (1, PROMPT)), do_sample=False, max_length=length, min_length=length)
    states = []
    for module in (*model.model.layers, model.model.norm):
        module.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
    model(tokens)
    expected = {"prompt": tokens[0, :PROMPT].clone(), "answer": tokens[0, PROMPT:].clone()}
    for name, keys in HEADS.items():
        shutil.rmtree(name, ignore_errors=True)
        write_head(name, keys)
        with tempfile.TemporaryDirectory() as converted:
            if name.endswith("authors"):
                to_authors_layout(name, converted)
            expected[name] = draft_logits(load_head(converted if name.endswith("authors") else name), states, tokens)
    save_file(expected, "expected.safetensors")


if __name__ == "__main__":
    main()
