"""Tiny Qwen3 models that pool, in the files of the real uploads. Their weights follow from a fixed seed."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

# What sentence-transformers gives for these. tests/e2e/agents/test_sentence_transformers.py checks and rewrites it.
RECORDED = Path(__file__).parents[1] / "engine" / "pooling" / "recorded.json"
TEXTS = ["Ants farm fungus.", "a", "Ünï 日本語 🙂\r\n", "The tide turns twice a day, and no moon says yes. " * 5]
QUERY = "What do ants eat?"
INSTRUCTION = "Find facts about insects"
LABELS = ["spam", "ham", "eggs"]
HIDDEN = 128
CONTEXT = 1024

JUDGE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
WEB_SEARCH = "Given a web search query, retrieve relevant passages that answer the query"
ANSWER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_BY_ROLE = "{{% for m in messages if m.role == '{}' %}}{{{{ m.content }}}}{{% endfor %}}{{{{ '' }}}}".format
PAIR_TEMPLATE = f"{JUDGE}<Instruct>: {_BY_ROLE('system')}\n<Query>: {_BY_ROLE('query')}\n"
PAIR_TEMPLATE += f"<Document>: {_BY_ROLE('document')}{ANSWER}\n"
# Like Qwen3's, it passes over a role that it does not know.
CHAT_TEMPLATE = (
    "{% for m in messages if m.role in ('system', 'user') %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
    "{% endfor %}"
)

_LETTERS = sorted(pre_tokenizers.ByteLevel.alphabet())
_VOCABULARY = {token: index for index, token in enumerate([*_LETTERS, "no", "ye", "yes"])}
END = len(_VOCABULARY)
VOCAB_SIZE = 320


def as_on_the_model_card(query, document, instruction=WEB_SEARCH):
    return f"{JUDGE}<Instruct>: {instruction}\n<Query>: {query}\n", f"<Document>: {document}{ANSWER}"


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def _random(rng, *shape):
    return (rng.standard_normal(shape) * shape[-1] ** -0.5).astype(np.float32)


def _write_tokenizer(folder, appends_end, template):
    tokenizer = Tokenizer(models.BPE(_VOCABULARY, [("y", "e"), ("ye", "s"), ("n", "o")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    if appends_end:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="$A <|endoftext|>", pair="$A $B <|endoftext|>", special_tokens=[("<|endoftext|>", END)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    write_json(folder / "tokenizer_config.json", settings | ({"chat_template": template} if template else {}))


def _write_model(folder, root="model.", head=None, appends_end=False, template=CHAT_TEMPLATE, **config):
    rng = np.random.default_rng(0)
    shapes = {"self_attn.q_proj": (256, HIDDEN), "self_attn.k_proj": (128, HIDDEN), "self_attn.v_proj": (128, HIDDEN)}
    shapes |= {"self_attn.o_proj": (HIDDEN, 256), "mlp.gate_proj": (256, HIDDEN), "mlp.up_proj": (256, HIDDEN)}
    shapes |= {"mlp.down_proj": (HIDDEN, 256), "self_attn.q_norm": (64,), "self_attn.k_norm": (64,)}
    shapes |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    named = {f"layers.{index}.{module}": shape for index in range(2) for module, shape in shapes.items()}
    named |= {"embed_tokens": (VOCAB_SIZE, HIDDEN), "norm": (HIDDEN,)}
    tensors = {f"{root}{name}.weight": _random(rng, *shape) + (len(shape) == 1) for name, shape in named.items()}
    tensors |= {f"{name}.weight": _random(rng, rows, HIDDEN) for name, rows in (head or {}).items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": VOCAB_SIZE}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": CONTEXT}
    kind = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "transformers_version": "5.0.0"}
    write_json(folder / "config.json", kind | sizes | {"tie_word_embeddings": True} | config)
    _write_tokenizer(folder, appends_end, template)
    return folder


def write_modules(folder, **modules):
    """Each with its settings, in their order, after the Transformer."""
    entries = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, settings) in enumerate(modules.items(), 1):
        package = "cross_encoder.modules.logit_score" if kind == "LogitScore" else "models"
        path = f"{index}_{kind}"
        entries.append(
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.{package}.{kind}"}
        )
        if settings:
            write_json(folder / path / "config.json", settings)
    write_json(folder / "modules.json", entries)


def write_embedder(folder):
    """As Qwen3-Embedding: it calls itself a causal model, but has no head and no prefix."""
    _write_model(folder, root="", appends_end=True, tie_word_embeddings=False)
    flags = {"word_embedding_dimension": HIDDEN, "pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    write_modules(folder, Pooling=flags, Normalize=None)
    prompts = {"query": f"Instruct: {WEB_SEARCH}\nQuery:", "document": ""}
    write_json(folder / "config_sentence_transformers.json", {"prompts": prompts, "default_prompt_name": None})
    return folder


def write_projected(folder, mode="mean"):
    """It pools all but its prompt, has a Dense module, and does not normalize."""
    _write_model(folder, appends_end=True)
    pooling = {"embedding_dimension": HIDDEN, "pooling_mode": mode, "include_prompt": False}
    dense = {"in_features": HIDDEN, "out_features": 24, "activation_function": "torch.nn.modules.activation.Tanh"}
    write_modules(folder, Pooling=pooling, Dense=dense)
    rng = np.random.default_rng(1)
    weights = {"linear.weight": _random(rng, 24, HIDDEN), "linear.bias": _random(rng, 24)}
    save_file(weights, folder / "2_Dense" / "model.safetensors")
    prompts = {"prompts": {"query": "query: ", "passage": "passage: "}, "default_prompt_name": "passage"}
    write_json(folder / "config_sentence_transformers.json", prompts)
    return folder


def write_causal(folder):
    """As Qwen3-Reranker was first uploaded: nothing says that it is no chat model."""
    return _write_model(folder, head={"lm_head": VOCAB_SIZE}, tie_word_embeddings=False)


def write_reranker(folder):
    """The same weights, as they are uploaded now."""
    _write_model(folder, head={"lm_head": VOCAB_SIZE}, template=PAIR_TEMPLATE, tie_word_embeddings=False)
    write_modules(folder, LogitScore={"true_token_id": _VOCABULARY["yes"], "false_token_id": _VOCABULARY["no"]})
    logits = {"method": "forward", "method_output_name": "logits"}
    inputs = {"transformer_task": "text-generation", "module_output_name": "causal_logits"}
    inputs["modality_config"] = {"text": logits, "message": logits | {"format": "flat"}}
    write_json(folder / "sentence_bert_config.json", inputs)
    settings = {"model_type": "CrossEncoder", "activation_fn": "torch.nn.modules.linear.Identity"}
    settings |= {"prompts": {"query": WEB_SEARCH}, "default_prompt_name": "query"}
    write_json(folder / "config_sentence_transformers.json", settings)
    return folder


def write_classifier(folder, labels=("LABEL_0",), **options):
    """With one label and a chat template, as Qwen3-Reranker's sequence-classification form."""
    kind = {"architectures": ["Qwen3ForSequenceClassification"], "id2label": dict(enumerate(labels))}
    return _write_model(folder, head={"score": len(labels)}, pad_token_id=END, **kind | options)


def recorded(name):
    return np.array(json.loads(RECORDED.read_text())[name], np.float32)


def least_cosine(vectors, expected):
    vectors = np.asarray(vectors, np.float64)
    assert vectors.shape == expected.shape
    return ((vectors * expected).sum(-1) / np.linalg.norm(vectors, axis=-1) / np.linalg.norm(expected, axis=-1)).min()
