"""The worker's loop in the test's own process, where its logits can be seen."""

import itertools
import queue
import random
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import torch

from smidgen.contracts.config import ModelConfig
from smidgen.contracts.messages import AdapterUse, Load, LoadAdapter, Submit, Vocabulary
from smidgen.contracts.sampling import SamplingParams
from smidgen.grammar.matchers import grammar_of
from smidgen.runner.sampling.sampler import Sampler
from smidgen.worker.grammars import Grammars
from smidgen.worker.loop import Loop
from support.adapters import adapter_files
from support.models import LIMITS, relative_error, write_byte_tokenizer

BYTE_EOS = 255


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logits: list = field(default_factory=list)  # with drafts, those after the wrong ones too
    logprobs: list = field(default_factory=list)
    top_logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    prompt_top_logprobs: list | None = None
    ending: str | None = None


class Core:
    def __init__(self, folder, device="cpu", always_draft=False, group=None, tell_followers=lambda _: None, **config):
        batch = min(16, config.get("max_step_tokens", 16))
        config = {"kv_cache_tokens": 4096, "max_batch_size": batch, "max_step_tokens": 256} | config
        draft = config.get("draft_model")
        config = ModelConfig(model=str(folder), device=device, **config)
        load = Load(config, folder, trust="none", draft_folder=draft, always_draft=always_draft)
        self.loop = Loop(load, lambda _: None, group, tell_followers)
        self.ready, self.stats = self.loop.ready, self.loop.scheduler.stats
        self._ids = itertools.count()

    def load_adapter(self, *folders, merge=None):
        """What to give a request as its setting "adapter"."""
        adapter_id = next(self._ids)
        self.loop.runner.adapters.load(LoadAdapter(adapter_id, [*map(adapter_files, folders)], merge))
        return AdapterUse(adapter_id, f"key {adapter_id}")

    def run(self, requests):
        """Answers (prompt ids, sampling settings) pairs in one batch. Requests are greedy unless they say otherwise."""
        answers, by_sampling, by_row = {}, {}, {}
        for prompt, settings in requests:
            settings = {"temperature": 0} | settings
            adapter, sampling, request_id = settings.pop("adapter", None), SamplingParams(**settings), next(self._ids)
            answers[request_id] = by_sampling[id(sampling)] = Answer()
            stop_ids = frozenset(sampling.stop_token_ids)
            request = Submit(request_id, list(prompt), sampling, sampling.max_tokens, stop_ids, adapter)
            self.loop.scheduler.submit(self._with_grammar(request) if sampling.structured_outputs else request)
        admit, sample = Sampler.admit, Sampler.sample

        def note_row(sampler, admission):
            by_row[admission.row] = by_sampling[id(admission.sampling)]
            admit(sampler, admission)

        def note_logits(sampler, logits, rows, positions, *others):
            def noted(logits):
                for row, row_logits in zip(rows, logits.clone(), strict=True):
                    by_row[row].logits.append(row_logits)
                return logits

            seen = (lambda tensors: noted(logits(tensors))) if callable(logits) else noted(logits)
            return sample(sampler, seen, rows, positions, *others)

        def deliver(outputs):
            for request_id, token in zip(outputs.request_ids, outputs.token_ids, strict=True):
                answers[request_id].tokens.append(token)
            for place, logprob in outputs.logprobs.items():
                answers[outputs.request_ids[place]].logprobs.append(logprob)
                answers[outputs.request_ids[place]].top_logprobs.append(outputs.top_logprobs[place])
            for request_id, scores in outputs.prompt_logprobs.items():
                answers[request_id].prompt_logprobs = scores
                answers[request_id].prompt_top_logprobs = outputs.prompt_top_logprobs[request_id]
            for request_id, ending in (outputs.finished | outputs.failed | outputs.refused).items():
                answers[request_id].ending = ending

        with mock.patch.multiple(Sampler, admit=note_row, sample=note_logits):
            while not self.loop.scheduler.is_idle:
                self.loop.turn(deliver)
        assert self.stats().pages_in_use == 0
        return list(answers.values())

    def _with_grammar(self, request):
        """Over the byte tokenizer."""
        if not self.loop.grammars:
            with tempfile.TemporaryDirectory() as folder:
                write_byte_tokenizer(Path(folder))
                vocabulary = Vocabulary(Path(folder, "tokenizer.json").read_text(), self.ready.vocab_size, (BYTE_EOS,))
            self.loop.grammars = Grammars(vocabulary, self.loop.runner.device)
        grammar, done = grammar_of(request.sampling.structured_outputs), queue.SimpleQueue()
        request = replace(request, grammar=grammar, stop_ids=request.stop_ids | {BYTE_EOS})
        self.loop.grammars.compile(request, done.put)
        assert self.loop.grammars.follow(done.get(), print)
        return request

    def generate(self, prompt, **settings):
        return self.run([(prompt, settings)])[0]

    def prompt_logits(self, prompt, **settings):
        """The logits after each token of the prompt."""
        answers = self.run([(prompt[: end + 1], {"max_tokens": 1} | settings) for end in range(len(prompt))])
        return torch.stack([answer.logits[0] for answer in answers]).cpu()


def assert_float16_logits(model, prompt, answer):
    """`model` is transformers', and is given the answer's tokens."""
    expected = model(torch.tensor([prompt + answer.tokens[:-1]])).logits[0, len(prompt) - 1 :]
    assert relative_error(torch.stack(answer.logits), expected) < LIMITS["float16"]


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(253), k=length)
