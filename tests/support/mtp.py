"""Random models with an MTP head, named as uploads name it, and a check of every pass that such a head makes."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from smidgen.model.decoder import Decoder
from smidgen.runner.speculation.paged_head import CHAIN, PagedHead
from support.families import write_model
from support.models import edit_config, edit_tensors, relative_error

FAVOURED = [97, 98, 99]  # the model and its head both choose among these, and so often agree


@dataclass
class Reference:
    model: torch.nn.Module
    head: Callable  # from hidden states and the tokens that follow them, to its own normed states

    def hidden(self, tokens):
        return self.model.get_decoder()(input_ids=torch.tensor([tokens]), use_cache=False).last_hidden_state

    def draft_logits(self, tokens, drafts):
        """For the draft that follows these, which follow the tokens."""
        states = self.hidden(tokens[:-1])
        for ahead in range(len(drafts) + 1):
            last = self.head(states, torch.tensor([tokens[1:] + drafts[:ahead]]))[:, -1:]
            states = torch.cat((states, last), 1)
        return self.model.lm_head(last)[0, 0]


def write_with_mtp(folder, keys):
    """The head's layer and its last norm are those of a model of one layer, which transformers runs."""
    is_qwen = keys["model_type"].startswith("qwen")
    one_layer = {"layer_types": ["full_attention"]} if is_qwen else {"first_k_dense_replace": 0}
    alone = write_model(folder / "alone", keys | one_layer | {"num_hidden_layers": 1, "initializer_range": 0.05})
    model = write_model(folder, keys)
    model.lm_head.weight *= 0.2
    model.lm_head.weight[FAVOURED] *= 12

    hidden = model.config.hidden_size
    join = torch.randn(hidden, 2 * hidden) * hidden**-0.5
    scales = 1 + 0.3 * torch.randn(2, hidden)
    if is_qwen:
        layer = "mtp.layers.0."
        outer = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"]
        edit_config(folder, mtp_num_hidden_layers=1)
    else:
        layer = f"model.layers.{model.config.num_hidden_layers}."
        outer = [layer + name for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
    saved = load_file(folder / "alone" / "model.safetensors")
    tensors = {name.replace("model.layers.0.", layer): each for name, each in saved.items() if ".layers.0." in name}
    values = [*(scale - int(is_qwen) for scale in scales), join, alone.model.norm.weight.clone()]
    tensors |= {f"{name}.weight": each for name, each in zip(outer, values, strict=True)}
    if not is_qwen:
        tensors[f"{layer}embed_tokens.weight"] = model.model.embed_tokens.weight.clone()
        tensors[f"{layer}shared_head.head.weight"] = model.lm_head.weight.clone()
    edit_tensors(folder, tensors | {"lm_head.weight": model.lm_head.weight.clone()})

    def head(states, tokens):
        inputs = (model.get_input_embeddings()(tokens), states)
        eps = model.config.rms_norm_eps
        normed = [F.rms_norm(each, (hidden,), scale, eps) for each, scale in zip(inputs, scales, strict=True)]
        return alone.model(inputs_embeds=torch.cat(normed, 2) @ join.T, use_cache=False).last_hidden_state

    return Reference(model, head)


@dataclass
class Pass:
    """One request's part of it."""

    length: int  # of the request, without drafts
    chain: list  # its last token, and the drafts before this one
    logits: torch.Tensor


@contextlib.contextmanager
def noting_passes(vocab_size, device="cpu"):
    """Start the worker inside it: its graphs must record the copy of their logits."""
    passes = []
    kept = torch.zeros(256, vocab_size, device=device)
    draft_logits, draft = Decoder.draft_logits, PagedHead.draft

    def keeping(decoder, normed):
        logits = draft_logits(decoder, normed)
        if logits is not None:
            kept[: len(logits)] = logits
        return logits

    def noting(head, columns):
        draft(head, columns)
        if head._decoder.group.rank:
            return
        chains, shifts = head.chains.tolist(), head._rows.accepted.tolist()
        for place, link in enumerate(columns.links):
            row, ahead = divmod(link, CHAIN)
            length = columns.positions[place] + shifts[columns.shift_rows[place]] - ahead + 2
            passes.append(Pass(length, chains[row][: ahead + 1], kept[place].cpu().clone()))

    with mock.patch.object(Decoder, "draft_logits", keeping), mock.patch.object(PagedHead, "draft", noting):
        yield passes


def errors_of(passes, reference, texts):
    """For each pass, that of its logits for the text that suits it best. `texts` are prompts with their answers."""
    errors = []
    for each in passes:
        last, *drafts = each.chain
        beginnings = {tuple(text[: each.length]) for text in texts if text[each.length - 1 : each.length] == [last]}
        expected = (reference.draft_logits(list(tokens), drafts) for tokens in beginnings)
        errors.append(min((relative_error(each.logits, logits) for logits in expected), default=torch.inf))
    return errors
