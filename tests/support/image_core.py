"""Requests with images, through the engine's preparation and the worker's loop, in the test's own thread."""

import asyncio
import itertools
import pickle
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from smidgen.contracts.config import ModelConfig
from smidgen.contracts.messages import Load, Submit
from smidgen.contracts.request import Delta, Request
from smidgen.contracts.sampling import SamplingParams
from smidgen.engine.images.prompts import ImagePrompts, send_pixels
from smidgen.engine.text.prompts import prompt_ids
from smidgen.engine.text.tokenizer import Tokenizer
from smidgen.runner.startup import start_runner
from smidgen.worker.loop import Loop
from support.images import IMAGE_ID, saved
from support.ranks import ThreadGroup

ALTERNATIVES = 20
_DEFAULTS = {"device": "cpu", "kv_cache_tokens": 2048, "max_batch_size": 4, "max_step_tokens": 256, "speculate": 0}


def _load(tiny, always_draft=False, **config):
    config = _DEFAULTS | config
    if config["device"] == "cpu":
        config["disable_kernels"] = "all"  # so that no shape has to be compiled for
    draft = config.get("draft_model")
    config = ModelConfig(model=str(tiny.folder), **config)
    return Load(config, tiny.folder, draft_folder=draft, always_draft=always_draft)


class ImageCore:
    def __init__(self, tiny, group=None, tell_followers=lambda _: None, **config):
        load = _load(tiny, **config)
        self.tiny = tiny
        self.loop = Loop(load, lambda _: None, group, tell_followers)
        ready = self.loop.ready
        tokenizer = Tokenizer(tiny.folder)
        self._tokenize = partial(prompt_ids, tokenizer=tokenizer, info=ready, most=None)
        self.prompts = ImagePrompts()
        self.prompts.start(ready, tokenizer, load.config)
        self._ids = itertools.count()
        self.encoded = 0  # images
        self.tenants = itertools.repeat("")  # of the coming requests
        if self.loop.runner.images:
            self.encoder = self.loop.runner.images.encoder
            self.encoder.tower.register_forward_hook(self._count)

    def send(self, message):
        self.encoder.note(message)

    def prepared(self, prompt, images, **sampling):
        # The model's token for an image would not be text to transformers.
        settings = {"temperature": 0, "max_tokens": 4, "logprobs": ALTERNATIVES, "logit_bias": {IMAGE_ID: -100}}
        request = Request(prompt, sampling=SamplingParams(**settings | sampling), images=images)
        if not images:
            return request.tokenized(asyncio.run(self._tokenize(request)))
        return asyncio.run(self.prompts.prepared(request, self._tokenize, self.loop.ready.max_context))

    def run(self, requests, adapter=None):
        """In one batch. A refusal is given as its cause."""
        answers = {}

        def deliver(outputs):
            for place, request_id in enumerate(outputs.request_ids):
                answers[request_id].token_ids.append(outputs.token_ids[place])
                answers[request_id].top_logprobs.append(outputs.top_logprobs[place])
            for request_id, tokens in outputs.cached_tokens.items():
                answers[request_id].num_cached_tokens = tokens
            answers.update(outputs.refused | outputs.failed)

        for request in requests:
            number = next(self._ids)
            answers[number] = Delta()
            send_pixels(request, self)
            images = self.prompts.placed(request) if request.images else ()
            sampling = request.sampling
            submit = Submit(number, request.prompt_ids, sampling, sampling.max_tokens, frozenset(), adapter)
            self.loop.submit(replace(submit, images=images, tenant=next(self.tenants)), deliver)
        while not self.loop.scheduler.is_idle:
            self.loop.turn(deliver)
        return list(answers.values())

    def check(self, cases, tolerance=1e-4, adapter=None, model=None, **sampling):
        """Runs (prompt, PIL images) pairs in one batch, and compares them with transformers. Returns the answers."""
        requests = [self.prepared(prompt, [*map(saved, images)], **sampling) for prompt, images in cases]
        answers = self.run(requests, adapter)
        for (prompt, images), request, answer in zip(cases, requests, answers, strict=True):
            ids, expected = self.tiny.logprobs(prompt, images, answer.token_ids, model)
            assert request.prompt_ids == ids
            assert_logprobs(answer.top_logprobs, expected, tolerance)
        return answers

    def _count(self, *_):
        self.encoded += 1


def assert_logprobs(top_logprobs, expected, tolerance=1e-4):
    for top, whole in zip(top_logprobs, expected, strict=True):
        torch.testing.assert_close(torch.tensor([*top.values()]), whole[[*top]], atol=tolerance, rtol=0)


@contextmanager
def on_two_ranks(tiny, **config):
    """Rank 1 is a thread, which is sent each step as a process would be."""
    slots, barrier, steps = [None] * 2, threading.Barrier(2, timeout=60), queue.Queue()

    def follow():
        runner, _ = start_runner(_load(tiny, **config), lambda _: None, ThreadGroup(1, slots, barrier))
        for step in map(pickle.loads, iter(steps.get, None)):
            runner.forward(step)
            runner.sample(step)

    with ThreadPoolExecutor(1) as pool:
        follower = pool.submit(follow)
        try:
            yield ImageCore(tiny, ThreadGroup(0, slots, barrier), lambda step: steps.put(pickle.dumps(step)), **config)
        finally:
            steps.put(None)
            follower.result()
