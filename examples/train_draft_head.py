"""Trains a small EAGLE-3 draft head for SmolLM2 on a CPU, and saves it as EAGLE's authors do.

It needs no data set: the model chats with itself, and the head learns the model's own distributions.
"""

import argparse
import json
import math
import shutil
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFT_VOCABULARY = 16384
TRAINED_VOCABULARY = 6144  # the likeliest of those. The others are mostly drafted by copying
HEADS = 5
HEAD_SIZE = 128
MLP_WIDTH = 1024
ROPE_THETA = 1e12  # so that only a quarter of a head's values turn, and the others can match tokens at any distance
STILL = [*range(16, 64), *range(80, 128)]  # those others
COPIED = 2 * HEAD_SIZE  # the first values of a state, which hold the votes of the heads that copy
FADE = 2**-8  # of those votes, in a state that is fed back
EPS = 1e-5
CHAT_TOKENS = 180
CHATS_A_STEP = 2
HELD_OUT = 16  # chats


@torch.no_grad()
def chat_with_itself(model, tokenizer, taps, chats, length):
    """The chats' tokens, and the states that enter the tapped layers. The model writes the user's turns too."""
    opening = tokenizer.apply_chat_template([{"role": "user", "content": "?"}], tokenize=False).rpartition("?")[0]
    inputs = torch.tensor([tokenizer.encode(opening)])
    config = model.config
    total = inputs.shape[1] + length
    cache = torch.empty(config.num_hidden_layers, 2, chats, config.num_key_value_heads, total, config.head_dim)
    tokens = torch.empty(chats, total, dtype=torch.long)
    states = torch.empty(chats, total, len(taps), config.hidden_size)
    new = slice(0, inputs.shape[1])

    def attend(module, query, key, value, mask, **_):  # transformers' own cache is copied whole for every token
        keys, values = cache[module.layer_idx]
        keys[:, :, new] = key
        values[:, :, new] = value
        if new.start == 0:
            attended = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
            return attended.transpose(1, 2), None
        grouped = query.reshape(chats, config.num_key_value_heads, -1, config.head_dim)
        return F.scaled_dot_product_attention(grouped, keys[:, :, : new.stop], values[:, :, : new.stop]), None

    AttentionInterface.register("in_place", attend)
    model.set_attn_implementation("in_place")
    hooks = []
    for index, tap in enumerate(taps):

        def keep(module, arguments, index=index):
            states[:, new, index] = arguments[0]

        hooks.append([*model.model.layers, model.model.norm][tap].register_forward_pre_hook(keep))
    while new.stop <= total:
        tokens[:, new] = inputs
        logits = model(inputs, position_ids=torch.arange(total)[None, new], use_cache=False).logits[:, -1]
        best = logits.expand(chats, -1).topk(40)
        is_answering = (tokens[:, : new.stop] == tokenizer.eos_token_id).sum(1, keepdim=True) % 2 == 0
        chances = (best.values / torch.where(is_answering, 0.5, 1.0)).softmax(1)
        inputs = best.indices.gather(1, chances.multinomial(1))
        new = slice(new.stop, new.stop + 1)
    for hook in hooks:
        hook.remove()
    return tokens, states


def normed(x):
    return F.rms_norm(x, x.shape[-1:], eps=EPS)


def whitening(rows):
    """The matrix after which their values are uncorrelated, and of like size. A head learns far faster from those."""
    variances, axes = torch.linalg.eigh(rows.T @ rows / len(rows))
    return axes * (variances + 0.1 * variances.median()).rsqrt() @ axes.T


def rotated(heads, positions):
    angles = positions[:, None] * ROPE_THETA ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    first, second = heads.chunk(2, -1)
    return torch.cat((first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()), -1)


class Head(nn.Module):
    """One EAGLE-3 layer. From the state at token t and the embedding of token t + 1, it predicts token t + 2."""

    def __init__(self, width, taps):
        super().__init__()
        self.fc = nn.Linear(taps * width, width, bias=False)
        self.qkv = nn.Linear(2 * width, 3 * HEADS * HEAD_SIZE, bias=False)
        self.o = nn.Linear(HEADS * HEAD_SIZE, width, bias=False)
        self.gate_up = nn.Linear(width, 2 * MLP_WIDTH, bias=False)
        self.down = nn.Linear(MLP_WIDTH, width, bias=False)
        self.out = nn.Linear(width, width, bias=False)  # the output matrix is the model's own, times this
        self.log_copy_gain = nn.Parameter(torch.zeros(()))
        self._wire(width)

    @torch.no_grad()
    def _wire(self, width):
        """Sets two circuits by hand, which so little text could not teach. The first tap must be the embedding."""
        for weight in self.parameters():
            weight *= 0.3
        code = range(len(STILL))
        by_head = (3, HEADS, HEAD_SIZE, -1)
        queries, keys, values = self.qkv.weight.view(by_head)
        copied = slice(COPIED)

        def fixed(weights):
            """The parts of the weights, or of their gradients, that training leaves alone."""
            fc, qkv, o, down, out = map(weights, (self.fc, self.qkv, self.o, self.down, self.out))
            qkv = qkv.view(by_head)
            return qkv[:2, :4], qkv[2, :2], fc[copied], o[copied], o[:, copied], down[copied], out[:, copied]

        self.fixed_gradients = lambda: fixed(lambda module: module.weight.grad)
        for part in fixed(lambda module: module.weight):
            part.zero_()
        # Two heads find where the new token stood before, and vote for what followed it.
        self.fc.weight[code, code] = 0.05  # a state begins with a faint code of its own token
        queries[:4, STILL, code] = 1
        keys[:2, STILL, [width + index for index in code]] = 20
        values[:2].view(COPIED, -1)[:, copied] = torch.eye(COPIED)
        self.o.weight[copied, copied] = torch.eye(COPIED)
        self.out.weight[copied, copied] = 0.025 * torch.eye(COPIED)
        # Two more attend to the new token itself, which reaches the MLP in no other way.
        keys[2:4, STILL, code] = 3
        values[2:4].view(COPIED, -1)[:, -COPIED:] += torch.eye(COPIED)
        self.o.weight[-COPIED:, COPIED : 2 * COPIED] += torch.eye(COPIED)
        self.fc.weight[COPIED:, COPIED - width :] += 0.3 * torch.eye(width - COPIED)

    def scales(self, of_copied):
        """For each of a state's values."""
        return torch.where(torch.arange(self.out.in_features) < COPIED, of_copied, 1)

    @property
    def output_scales(self):
        return self.scales((20 * self.log_copy_gain).exp())  # the factor lets it learn faster than the matrices

    def forward(self, embeddings, states, positions, context=None):
        """The next states, and the keys and values. A second draft sees the first ones' `context`, and itself."""
        qkv = self.qkv(torch.cat((embeddings, normed(states)), -1))
        queries, keys, values = qkv.unflatten(-1, (3, HEADS, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        keys = rotated(keys, positions)
        visible = positions[:, None] >= positions
        if context:
            visible = torch.cat((positions[:, None] > torch.arange(context[0].shape[2]), visible & visible.T), 1)
            keys, values = (torch.cat(both, 2) for both in zip(context, (keys, values), strict=True))
        attended = F.scaled_dot_product_attention(rotated(queries, positions), keys, values, visible)
        states = states + self.o(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(normed(states)).chunk(2, -1)
        return normed(states + self.down(F.silu(gate) * up)), (keys, values)


class Lessons:
    """The chats as the head reads them, and what it must predict."""

    @torch.no_grad()
    def __init__(self, model, tokens, states):
        self.first = int((tokens == tokens[0]).all(0).sum())  # the opening, which all share, is not scored
        matrix = model.lm_head.weight
        finals = model.model.norm(states[:, self.first :, -1])
        counts = torch.bincount(tokens[HELD_OUT:].flatten(), minlength=len(matrix))
        chances = sum((some[::8] @ matrix.T).softmax(1).sum(0) for some in finals[HELD_OUT:])
        self.vocabulary = (counts + 8 * chances).topk(DRAFT_VOCABULARY).indices
        trained = matrix[self.vocabulary[:TRAINED_VOCABULARY]]
        self.targets = [(some @ trained.T / 0.7).softmax(1).half() for some in finals]
        self.likeliest = torch.stack([(some @ matrix.T).argmax(1) for some in finals[:HELD_OUT]])

        embeddings = normed(model.model.embed_tokens.weight)
        states = normed(states)
        self.whitenings = [whitening(embeddings[self.vocabulary[:TRAINED_VOCABULARY]])]
        self.whitenings += [whitening(tap[:, self.first :].flatten(0, 1)) for tap in states.unbind(2)[1:]]
        self.states = torch.cat([tap @ each for tap, each in zip(states.unbind(2), self.whitenings, strict=True)], -1)
        self.outputs = matrix[self.vocabulary] @ whitening(trained)

    def drafts(self, head, chats):
        """The logits of first and second drafts, each with the positions whose distributions they should have."""
        states = self.states[chats]
        embeddings = states[:, 1:, : self.outputs.shape[1]]
        positions = torch.arange(embeddings.shape[1])
        firsts, context = head(embeddings, head.fc(states[:, :-1]), positions)
        some = positions[self.first + int(torch.randint(4, ())) :: 4]
        seconds, _ = head(embeddings[:, some], firsts[:, some - 1] * head.scales(FADE), some, context)
        outputs = self.outputs[:TRAINED_VOCABULARY]
        scored = positions[self.first - 1 :]
        pairs = ((firsts[:, scored], scored), (seconds, some))
        return [(head.out(each * head.output_scales) @ outputs.T, places + 1 - self.first) for each, places in pairs]


def train(head, lessons, epochs):
    chats = len(lessons.states) - HELD_OUT
    steps = epochs * math.ceil(chats / CHATS_A_STEP)
    optimizer = torch.optim.AdamW(head.parameters(), lr=6e-4, betas=(0.9, 0.98), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1 - step / steps))
    for epoch in range(epochs):
        for batch in (HELD_OUT + torch.randperm(chats)).split(CHATS_A_STEP):
            targets = torch.stack([lessons.targets[chat] for chat in batch])
            loss = 0
            for (logits, places), weight in zip(lessons.drafts(head, batch), (1, 0.4), strict=True):
                loss += weight * F.cross_entropy(logits.flatten(0, 1), targets[:, places].flatten(0, 1).float())
            loss.backward()
            for gradient in head.fixed_gradients():
                gradient.zero_()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        with torch.no_grad():
            first, second = (
                (lessons.vocabulary[logits.argmax(2)] == lessons.likeliest[:, places]).float().mean()
                for logits, places in lessons.drafts(head, slice(HELD_OUT))
            )
        print(f"epoch {epoch + 1}: on other chats, {first:.1%} of first drafts and {second:.1%} of second are right")


@torch.no_grad()
def save(folder, head, lessons, model, taps):
    """With the whitenings folded into the matrices that follow them."""
    width = model.config.hidden_size
    qkv = head.qkv.weight @ torch.block_diag(lessons.whitenings[0].T, torch.eye(width))
    names = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    layer = dict(zip(names, (*qkv.chunk(3), *head.gate_up.weight.chunk(2)), strict=True))
    layer |= {"self_attn.o_proj": head.o.weight, "mlp.down_proj": head.down.weight}
    layer |= dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm"), torch.ones(width))
    modules = {f"midlayer.{name}": weight for name, weight in layer.items()}
    modules |= {f"fc_norm.{index}": torch.ones(width) for index in range(len(taps))}
    modules["norm"] = head.scales(FADE)
    modules["fc"] = head.fc.weight @ torch.block_diag(*lessons.whitenings).T
    # Training undervalues the votes, since the head comes to know its chats by heart.
    modules["lm_head"] = lessons.outputs @ head.out.weight * head.output_scales * head.scales(2 / FADE)
    tokens, order = lessons.vocabulary.sort()
    modules["lm_head"] = modules["lm_head"][order]
    tensors = {f"{name}.weight": weight.bfloat16().contiguous() for name, weight in modules.items()}
    save_file(tensors | {"d2t": tokens - torch.arange(DRAFT_VOCABULARY)}, folder / "model.safetensors")
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "vocab_size": model.config.vocab_size,
        "draft_vocab_size": DRAFT_VOCABULARY,
        "hidden_size": width,
        "intermediate_size": MLP_WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": HEADS,
        "head_dim": HEAD_SIZE,
        "rms_norm_eps": EPS,
        "rope_theta": ROPE_THETA,
        "eagle_aux_hidden_state_layer_ids": taps,
        "fc_norm": True,
        "norm_output": True,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    # safetensors lets only its owner read the file, and a server may run as another user.
    shutil.copymode(folder / "config.json", folder / "model.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to save the head")
    parser.add_argument("--model", default=MODEL, help="a folder or a hub id (default: %(default)s)")
    parser.add_argument("--chats", type=int, default=256, help="how many to write (default: %(default)s)")
    parser.add_argument("--epochs", type=int, default=5, help="(default: %(default)s)")
    args = parser.parse_args()
    if args.chats <= HELD_OUT or args.epochs < 1:
        parser.error(f"it takes more than {HELD_OUT} chats, and at least one epoch")
    args.folder.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    layers = model.config.num_hidden_layers
    taps = [0, layers * 4 // 5, layers]
    print(f"writing {args.chats} chats")
    lessons = Lessons(model, *chat_with_itself(model, tokenizer, taps, args.chats, CHAT_TOKENS))
    torch.manual_seed(0)
    head = Head(model.config.hidden_size, len(taps))
    train(head, lessons, args.epochs)
    save(args.folder, head, lessons, model, taps)
    print(f"saved the head in {args.folder}")


if __name__ == "__main__":
    main()
