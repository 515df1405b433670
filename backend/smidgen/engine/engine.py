"""The Engine: one model in worker processes, for any number of requests at once."""

import asyncio
import contextlib
import copy
import functools
import itertools
import logging
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Collection, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from smidgen.contracts.config import ModelConfig
from smidgen.contracts.messages import AdapterUse, Load, Ready, Stats, Submit, Vocabulary
from smidgen.contracts.pooling.reader import read_pooling
from smidgen.contracts.pooling.spec import Pooling, PoolingTask, Task
from smidgen.contracts.request import Delta, Request
from smidgen.contracts.sampling import SamplingParams
from smidgen.contracts.structured import StructuredOutputs
from smidgen.contracts.tenant import current_tenant
from smidgen.engine.adapters.background import BackgroundJob
from smidgen.engine.adapters.expert_room import with_room_for_experts
from smidgen.engine.adapters.registry import Registry, unknown_adapter
from smidgen.engine.download import downloading, draft_folder, model_folder
from smidgen.engine.grammar_checks import GrammarChecks
from smidgen.engine.images.prompts import ImagePrompts, ids_to_route_by, send_pixels
from smidgen.engine.pooling.calls import Texts, pool_all, requests_of
from smidgen.engine.pooling.inputs import PoolingInputs
from smidgen.engine.pooling.results import check_dimensions, check_task, result_of
from smidgen.engine.replica.devices import Gpus, gpus_of_replicas
from smidgen.engine.replicas import Replicas
from smidgen.engine.router import Setting
from smidgen.engine.siblings import call_id, shared_ids
from smidgen.engine.streams import Stream
from smidgen.engine.text.output_processor import OutputProcessor
from smidgen.engine.text.prompts import answer_length, prompt_ids
from smidgen.engine.text.template_file import read_template
from smidgen.engine.text.tokenizer import Tokenizer
from smidgen.errors import CheckpointError, ConfigError, InvalidRequest, NotReady, SmidgenError
from smidgen.files.model_folder import is_head
from smidgen.grammar.matchers import grammar_of, only_tokens
from smidgen.system.timeouts import unless_stalled

log = logging.getLogger(__name__)

T = TypeVar("T")


class Engine:
    """Generates text from one model, or pools. It starts once, and may be used from any thread and any event loop."""

    tokenizer: Tokenizer  # once started
    _pooling_inputs: PoolingInputs  # likewise, if it pools

    def __init__(self, config: ModelConfig | str | os.PathLike[str], **config_keys: Any) -> None:
        if isinstance(config, ModelConfig):
            self.config = config.replace(**config_keys)
        else:
            keys: dict[str, Any] = {"model": config}
            self.config = ModelConfig(**keys | config_keys)
        self.device_share = 1.0  # of the default memory_fraction; a server sets this before start()
        self.gpus: tuple[Gpus, ...] = ()  # of each replica, unless they are the first; likewise
        self.name = self.config.model  # in the log; a Predictor gives it its own
        self.retest_kernels = False  # whatever the self-test cache holds
        self.always_draft = False  # for benchmarks: whether or not it pays
        self.pooling: Pooling | None = None  # once its files are read, unless it generates
        self.images = ImagePrompts()
        self._replicas = Replicas()
        self._grammar_checks = GrammarChecks(self._vocabulary)
        self.has_started = False
        self._request_ids = itertools.count()
        self._start_lock = threading.Lock()

    def start(self) -> Self:
        """Download and load the model, and return when it is ready."""
        with self._start_lock:
            if not self.has_started and self.failure is None:
                try:
                    with self._replicas.display:
                        self._load()
                except BaseException as error:
                    if isinstance(error, SmidgenError):
                        self._replicas.end(error)
                    self.close()
                    raise
        self.check_ready()
        return self

    def close(self) -> None:
        """Fail open requests and stop the workers. Also interrupts a start() on another thread."""
        self._replicas.close(NotReady("the engine was closed"))
        self._grammar_checks.close()
        self.images.close()
        if self._adapters:
            self._adapters.join()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def ready(self) -> bool:
        return self.ready_replicas > 0

    @property
    def ready_replicas(self) -> int:
        """How many of its `data_parallel` replicas serve now."""
        return self._replicas.ready_count if self.has_started else 0

    @property
    def failure(self) -> SmidgenError | None:
        """Why it does not serve and never will again."""
        return self._replicas.failure

    @property
    def restarts(self) -> int:
        """How many times the workers of any replica have been started again."""
        return self._replicas.restarts

    def check_ready(self) -> None:
        self._replicas.check_serving()
        if not self.has_started:
            raise NotReady("the model is still loading")

    def check_task(self, wanted: Task) -> None:
        """Raises InvalidRequest if this model is for something else."""
        check_task(self.name, self.pooling.task if self.pooling else "generate", wanted)

    @property
    def info(self) -> Ready:
        """The model as it was loaded."""
        if not self.has_started:
            self.check_ready()
        assert self._replicas.info
        return self._replicas.info

    def stats(self, timeout: float | None = None) -> Stats:
        """Of all replicas together. Each answers between two steps."""
        self.check_ready()
        return self._replicas.stats(timeout)

    def stats_in_step(self) -> Stats:
        """Without waiting for the worker: as its step began, with the requests that have come or gone since."""
        self.check_ready()
        return self._replicas.stats_in_step()

    @property
    def _adapters(self) -> Registry | None:
        return self._replicas.adapters

    @property
    def adapter_names(self) -> Collection[str]:
        """Those of the config and of load_adapter(), but not those that requests found in adapter_sources."""
        return self._adapters.names if self._adapters and self.has_started else self.config.adapters.keys()

    @property
    def adapters(self) -> Registry:
        """For the server, which must not block."""
        self.check_ready()
        if self._adapters is None:
            raise ConfigError("no memory was set aside for adapters: set adapters, adapter_sources or adapter_api")
        return self._adapters

    def load_adapter(self, name: str, source: str | os.PathLike[str]) -> None:
        """Add or replace an adapter, from any folder or hub id. Blocks until checked; a bad one changes nothing."""
        self.adapters.load(name, os.path.abspath(source) if isinstance(source, os.PathLike) else source).wait()

    def unload_adapter(self, name: str) -> None:
        """Open requests finish on it."""
        if not self.adapters.unload(name).wait():
            raise unknown_adapter(name, self.adapter_names)

    async def prepare(self, request: Request) -> Request:
        """A copy of the request with its `prompt_ids`, checked against the model."""
        self.check_ready()
        self.check_task(request.pooling.task if request.pooling else "generate")
        if request.pooling and not request.images:  # which such a model refuses below
            check_dimensions(request.pooling, self.info.pooled_width)
            return request.tokenized(await self._pooling_inputs.ids(request, self.info))
        if request.images:
            prepared = await self.images.prepared(request, self._tokenize, self.info.max_context)
        else:
            prepared = request.tokenized(await self._tokenize(request))
        if wanted := self._form_of(request.sampling):
            await self._grammar_checks.check(wanted)  # now, so that a stream is refused before it begins
        return prepared

    async def stream(self, request: Request) -> AsyncGenerator[Delta, None]:
        """The answer, part by part. Leaving or cancelling the stream frees the request."""
        # Again, if it is already prepared: a hook may since have changed its ids, logit_bias or schema in place.
        # Text that is unchanged is not tokenized again.
        request = await self.prepare(request)
        ids = request.prompt_ids or []
        sampling = request.sampling
        info = self.info
        stop_ids = frozenset(sampling.stop_token_ids)
        if not sampling.ignore_eos:
            stop_ids |= {token_id for token_id in self.tokenizer.eos_ids if 0 <= token_id < info.vocab_size}
        max_tokens = 1 if request.pooling else answer_length(len(ids), sampling, info.max_context)
        max_tokens = min(max_tokens, self.config.max_answer_tokens or max_tokens)
        request_id = next(self._request_ids)
        wanted = self._form_of(sampling)
        grammar = grammar_of(wanted) if wanted else None
        images = self.images.placed(request) if request.images else ()
        lone = self._replicas.lone
        replica = lone or self._replicas.route(request_id, ids_to_route_by(ids, images), self._setting(sampling))
        lease = None

        def release() -> None:
            if not lone:
                self._replicas.release(replica, request_id)
            if lease:
                lease.end()

        try:
            workers = replica.serving()
            lease = self._lease_adapter(replica.number, sampling)
            adapter = await lease.answered() if lease else None
            stream = Stream(OutputProcessor(self.tokenizer, sampling, len(ids)), on_over=release)
            submit = Submit(
                request_id=request_id,
                prompt_ids=ids,
                sampling=self._for_worker(sampling),
                max_tokens=max_tokens,
                stop_ids=stop_ids,
                adapter=adapter,
                images=images,
                grammar=grammar,
                tenant=current_tenant.get(),
                call_id=call_id(),
                pooled_from=self._pooling_inputs.pooled_from(request) if request.pooling else 0,
            )
            if images:
                send_pixels(request, workers)
            replica.submit(workers, submit, stream, self._vocabulary)
            finished = False
            while not finished:
                delta = await stream.next_delta()
                finished = delta.finish_reason is not None
                if delta.pooled is not None and self.pooling and request.pooling:
                    delta.pooled = result_of(delta.pooled, self.pooling, request.pooling)
                yield delta
        finally:
            replica.streams.abort(request_id)
            release()

    def generate(self, prompt: str | list[int] | Request, *, images: list[Any] | None = None, **sampling: Any) -> Delta:
        """The whole answer. Blocks; `sampling` takes the fields of SamplingParams."""
        if isinstance(prompt, Request):
            request = copy.copy(prompt)
        else:
            request = Request(prompt_ids=prompt) if isinstance(prompt, list) else Request(prompt)
        request.sampling = request.sampling.replace(**sampling)
        if images is not None:
            request.images = images

        async def whole() -> Delta:
            return Delta.join([delta async for delta in self.stream(request)])

        return _run(whole())

    def embed(self, texts: Texts, **settings: Any) -> np.ndarray:
        """A row for each text, or one vector for one. Blocks; `settings` takes the fields of PoolingParams."""
        return self._pool("embed", texts, settings)

    def rerank(self, query: str, documents: Texts, **settings: Any) -> np.ndarray:
        """Each document's score, in their order."""
        return self._pool("rerank", documents, settings | {"query": query})[..., 0]

    def classify(self, texts: Texts, **settings: Any) -> np.ndarray:
        """For each text, each label's probability."""
        return self._pool("classify", texts, settings)

    def _pool(self, task: PoolingTask, texts: Texts, settings: dict[str, Any]) -> np.ndarray:
        requests = requests_of(task, texts, settings, name="documents" if task == "rerank" else "texts")
        deltas = _run(pool_all(requests, self.stream))
        vectors = np.array([delta.pooled for delta in deltas])
        return vectors[0] if requests.is_single else vectors

    def _tokenize(self, request: Request) -> Awaitable[list[int]]:
        tokenize = functools.partial(prompt_ids, request, self.tokenizer, self.info, self.config.max_prompt_tokens)
        return shared_ids(request, self, tokenize)

    def _form_of(self, sampling: SamplingParams) -> StructuredOutputs | None:
        if not sampling.allowed_token_ids:
            return sampling.structured_outputs
        allowed = set(sampling.allowed_token_ids)
        if allowed <= self.tokenizer.eos_ids and (sampling.ignore_eos or sampling.min_tokens):
            raise InvalidRequest("allowed_token_ids must have more than EOS with ignore_eos or min_tokens")
        return only_tokens(allowed - self.tokenizer.eos_ids)

    def _for_worker(self, sampling: SamplingParams) -> SamplingParams:
        """A grammar allows every EOS where it may end, so those that allowed_token_ids lacks are banned."""
        if not sampling.allowed_token_ids:
            return sampling
        allowed = () if sampling.ignore_eos else sampling.allowed_token_ids
        return sampling.banning(set(self._vocabulary().eos_ids).difference(allowed))

    def _setting(self, sampling: SamplingParams) -> Setting:
        adapter = sampling.merged_adapters or sampling.lora_name or self.config.default_adapter
        return Setting(current_tenant.get(), sampling.cache_salt, adapter)

    def _lease_adapter(self, replica: int, sampling: SamplingParams) -> BackgroundJob[AdapterUse] | None:
        name = sampling.merged_adapters.ids[0] if sampling.merged_adapters else sampling.lora_name
        if name is None:
            if (name := self.config.default_adapter) is None:
                return None
            sampling = sampling.replace(lora_name=name)
        if self._adapters is None:
            raise unknown_adapter(name, ())
        return self._adapters.lease(replica, sampling)

    def _vocabulary(self) -> Vocabulary:
        return self.tokenizer.vocabulary(self.info.vocab_size)

    def _load(self) -> None:
        config = self.config
        replicas = self._replicas
        if config.default_adapter and config.default_adapter not in config.adapters:
            raise ConfigError(f"default_adapter is {config.default_adapter!r}, which is not a name in adapters")
        chat_template = read_template(config.chat_template) if config.chat_template else None
        gpus = gpus_of_replicas(config, self.gpus)
        if config.ray_address and config.data_parallel > 1:
            replicas.check_cluster(config)
        with replicas.lock:
            if config.uses_adapters and self.failure is None:
                replicas.adapters = Registry(config)
        if replicas.adapters:
            downloading("fetching adapters", replicas.adapters.fetch_configured, config)
            config = with_room_for_experts(config, replicas.adapters.expert_ranks)
        draft = draft_folder(config, replicas.display.show)
        folder = model_folder(config, replicas.display.show)
        self.pooling = read_pooling(folder, config)
        if draft and os.path.isdir(os.path.expanduser(config.draft_model or "")):
            config = config.replace(draft_model=draft)  # a Ray node has another working directory
        load = Load(config, folder, self.device_share, trust="none" if self.retest_kernels else "all")
        replicas.start(replace(load, draft_folder=draft, always_draft=self.always_draft), self.name, gpus)
        try:
            load_tokenizer = functools.partial(Tokenizer, folder, chat_template)
            self.tokenizer = unless_stalled("loading the tokenizer", load_tokenizer, config.stall_timeout)
            of_the_model = self.tokenizer.sampling_defaults if config.use_generation_config else {}
            self.tokenizer.sampling_defaults = of_the_model | config.sampling_defaults
            if self.pooling:
                self._pooling_inputs = PoolingInputs(self.pooling, self.tokenizer, config)
                self.tokenizer.sampling_defaults = {}
            if draft:
                check = functools.partial(_check_draft_tokenizer, self.tokenizer, draft)
                unless_stalled("loading the draft model's tokenizer", check, config.stall_timeout)
        except SmidgenError as error:
            raise copy.copy(self.failure or error) from None  # the workers say more of a damaged config.json
        replicas.wait_until_loaded()
        if replicas.adapters:
            registry = replicas.adapters
            unless_stalled(
                "checking adapters", registry.check_configured, config.stall_timeout, lambda: registry.checked
            )
        assert replicas.info
        self.images.start(replicas.info, self.tokenizer, config)
        self.has_started = True
        times = self.info.compile_seconds, self.info.self_test_seconds
        log.info("The kernels took %.1f s to compile or load, and %.1f s more to test", *times)


def _run(work: Coroutine[Any, Any, T]) -> T:
    """On a thread of its own, since this one may already run a loop, as in a notebook."""
    with contextlib.closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(1) as thread:
        task = loop.create_task(work)
        try:
            return thread.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)  # for Ctrl-C


def _check_draft_tokenizer(tokenizer: Tokenizer, draft: Path) -> None:
    """Added tokens may differ, as between a base model and a chat model: that can only make a draft wrong."""
    try:
        if is_head(draft):  # it has no tokenizer of its own
            return
        of_draft = Tokenizer(draft)
    except CheckpointError as error:
        raise CheckpointError(f"draft_model: {error}") from None
    own = tokenizer.ordinary_tokens(of_draft)
    other = of_draft.ordinary_tokens(tokenizer)
    if differing := own.items() ^ other.items():
        token, _ = min(differing, key=lambda item: (item[1], item[0]))
        raise ConfigError(
            f"draft_model has another tokenizer than the model: {token!r} has the id {own.get(token, 'none')} in the "
            f"model's and {other.get(token, 'none')} in that of {draft}. Choose one of the same family, or none"
        )
