"""Draft models, and requests on which random weights accept some drafts and not others."""

import copy

import torch

from smidgen.contracts.step import StepCosts
from support.core import Core, prompt_of
from support.models import write_byte_tokenizer

FEW_TOKENS = dict.fromkeys((97, 98, 99), 30)  # as a logit_bias, it makes a text that repeats itself often


def write_draft(model, folder, noise=0.004, padding=0):
    """A disturbed copy of transformers' `model`, which agrees with it about two times in three."""
    draft = copy.deepcopy(model)
    torch.manual_seed(1)
    for parameter in draft.parameters():
        parameter += noise * torch.randn_like(parameter)
    if padding:
        draft.resize_token_embeddings(model.config.vocab_size + padding, mean_resizing=False)
    draft.save_pretrained(folder)
    write_byte_tokenizer(folder)
    return folder


def speculating(folder, draft=None, lags=True, **config):
    """It always drafts. With `lags` it plans before it hears of the last step, as on a GPU."""
    core = Core(folder, **{"speculate": 4, "always_draft": True} | config, draft_model=draft)
    core.loop.overlaps = lags
    return core


def linear_costs(per_token, per_pass=0.0, draft_context=0):
    return StepCosts([1 + per_token * (tokens - 1) for tokens in range(33)], 0, [per_pass] * 33, draft_context)


def mixed_requests(is_biased, max_tokens=40):
    shared, common = prompt_of(40, seed=9), {"max_tokens": max_tokens, "logit_bias": FEW_TOKENS if is_biased else {}}
    settings = [
        (prompt_of(1), {"logprobs": 2}),
        (prompt_of(16), {"temperature": 0.7, "seed": 1, "logprobs": 0}),
        (shared + prompt_of(9), {"temperature": 1.0, "top_k": 20, "top_p": 0.9, "seed": 2}),
        (shared + prompt_of(60, 1), {"stop_token_ids": [97, 98], "min_tokens": 21}),
        (prompt_of(33, 2), {"prompt_logprobs": 0, "temperature": 0.5, "typical_p": 0.9, "seed": 3}),
        (prompt_of(20, 3), {"repetition_penalty": 1.3, "frequency_penalty": 0.4}),
    ]
    return [(prompt, common | own) for prompt, own in settings]


def ruled_requests(is_biased, max_tokens=60):
    """Under a schema, a budget of tokens, a tool's markers and each penalty, beside a request that is free."""
    shared, common = prompt_of(40, seed=9), {"max_tokens": max_tokens, "logit_bias": FEW_TOKENS if is_biased else {}}
    fields = {"first_name": {"type": "string", "maxLength": 12}, "colour": {"enum": ["crimson", "cobalt"]}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    budget = 'start: thought <s> "call(" /[a-c]{9}/ ")" <pad>\nthought[max_tokens=17]: /[^<]+/'
    settings = [
        (shared + prompt_of(3), {"structured_outputs": {"json": schema}, "logprobs": 1}),
        (shared + prompt_of(7), {"structured_outputs": {"json": schema}, "temperature": 0.8, "seed": 1}),
        (prompt_of(5), {"structured_outputs": {"grammar": budget}, "presence_penalty": 0.2}),
        (prompt_of(9, 1), {}),
        (prompt_of(20, 2), {"repetition_penalty": 1.02}),
        (prompt_of(11, 3), {"presence_penalty": 0.3, "temperature": 0.3, "seed": 2}),
        (prompt_of(30, 4), {"frequency_penalty": 0.05}),
    ]
    return [(prompt, common | own) for prompt, own in settings]


def assert_same_answers(answers, expected):
    for answer, plain in zip(answers, expected, strict=True):
        assert (answer.tokens, answer.ending) == (plain.tokens, plain.ending)
        for name in ("logprobs", "top_logprobs", "prompt_logprobs"):
            torch.testing.assert_close(getattr(answer, name), getattr(plain, name), atol=1e-4, rtol=0)


def assert_some_accepted(stats):
    assert 0.1 * stats.drafted_tokens < stats.accepted_tokens < 0.9 * stats.drafted_tokens


def never_waiting(method):
    def run(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return method(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return run
