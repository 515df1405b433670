"""The Engine, on the real worker."""

import asyncio
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from smidgen import CheckpointError, Delta, Engine, EngineError, InvalidRequest, NotReady, Request, SamplingParams
from support.long_context import CONTEXT, ENDLESS, with_long_context
from support.server import wait_for

EOS = 255
GREEDY = {"temperature": 0, "ignore_eos": True}
LETTERS = dict.fromkeys(b"abcdefgh", 100)


@pytest.fixture(scope="module")
def model(tiny_llama, tmp_path_factory):
    return with_long_context(tiny_llama, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def engine(model):
    with Engine(model, device="cpu", dtype="float32", kv_cache_tokens=CONTEXT + 1024) as engine:
        yield engine


async def parts_of(engine, prompt, **sampling):
    return [delta async for delta in engine.stream(Request(prompt, sampling=SamplingParams(**sampling)))]


def is_idle(engine):
    stats = engine.stats()
    return (stats.running, stats.waiting, stats.pages_in_use) == (0, 0, 0)


def test_text_is_the_decoded_tokens_streamed_or_not(engine):
    sampling = {"max_tokens": 200, "seed": 2**80, "ignore_eos": True}
    whole = engine.generate("你好", **sampling)
    assert whole.text == bytes(token for token in whole.token_ids if token < 253).decode(errors="replace")
    assert (len(whole.token_ids), whole.finish_reason, whole.num_prompt_tokens) == (200, "length", 6)
    assert Delta.join(asyncio.run(parts_of(engine, "你好", **sampling))) == whole
    assert engine.generate(Request(prompt_ids=list("你好".encode())), **sampling) == whole


def test_eos_and_stop_tokens(engine):
    stopped = engine.generate("a", logit_bias={EOS: 100})
    assert (stopped.text, stopped.token_ids, stopped.finish_reason) == ("", [EOS], "stop")
    assert engine.generate("a", logit_bias={EOS: 100}, ignore_eos=True).token_ids == [EOS] * 16
    stopped = engine.generate("a", logit_bias={98: 100, 99: 50}, stop_token_ids=[98], min_tokens=3)
    assert (stopped.text, stopped.finish_reason) == ("ccc", "stop")


def test_a_stop_string_ends_the_request_in_the_worker(engine):
    text = engine.generate("a", max_tokens=40, seed=1, logit_bias=LETTERS).text
    stop = text[20:23]
    stopped = engine.generate("a", seed=1, logit_bias=LETTERS, stop=stop, **ENDLESS)
    assert (stopped.text, stopped.finish_reason) == (text[: text.index(stop)], "stop")
    assert len(stopped.token_ids) == text.index(stop) + 3
    wait_for(lambda: is_idle(engine))


def test_a_prompt_of_long_tokens_is_not_cut(engine, monkeypatch):
    monkeypatch.setattr(engine.tokenizer, "encode", lambda text: [97] * (len(text) // 100))
    assert len(asyncio.run(engine.prepare(Request("a" * 100 * (CONTEXT - 1)))).prompt_ids) == CONTEXT - 1


@pytest.mark.parametrize("prompt", ["xy" * 10 + "the end", "xy" * 10**6 + "the end", [*b"abcthe end"]], ids=len)
def test_truncation_keeps_the_end(engine, prompt, monkeypatch):
    def kept(**sampling):
        request = Request(prompt_ids=prompt) if isinstance(prompt, list) else Request(prompt)
        request.sampling = SamplingParams(**sampling)
        return asyncio.run(engine.prepare(asyncio.run(engine.prepare(request)))).prompt_ids

    assert kept(truncate_prompt_tokens=7) == kept(truncate_prompt_tokens=-1, max_tokens=CONTEXT - 7) == [*b"the end"]
    if isinstance(prompt, str):
        monkeypatch.setattr(engine.tokenizer, "_adds_bos", True)
        assert kept(truncate_prompt_tokens=4) == [254, *b"end"]


def test_logprobs(engine):
    whole = engine.generate("abcde", max_tokens=4, logprobs=2, prompt_logprobs=0, **GREEDY)
    assert [next(iter(top.items())) for top in whole.top_logprobs] == list(
        zip(whole.token_ids, whole.logprobs, strict=True)
    )
    assert [len(top) for top in whole.top_logprobs] == [2] * 4
    scored = engine.generate([*b"abcde", *whole.token_ids], max_tokens=1, prompt_logprobs=0)
    assert scored.prompt_logprobs == pytest.approx(whole.prompt_logprobs + whole.logprobs, abs=1e-4)


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e-4},
        {"temperature": 1e-20, "repetition_penalty": 1e-6},
        {"temperature": 1e20, "repetition_penalty": 1e6, "top_k": 2**31 - 1},
        {"top_p": 1e-4},
        {"top_p": 1e-300, "min_p": 1, "seed": -(2**70)},
    ],
)
def test_extreme_settings_finish_beside_a_normal_request(engine, extreme):
    async def both():
        return await asyncio.gather(parts_of(engine, "a", ignore_eos=True, **extreme), parts_of(engine, "b", **GREEDY))

    extreme_parts, normal_parts = asyncio.run(both())
    assert len(Delta.join(extreme_parts).token_ids) == 16
    assert Delta.join(normal_parts) == engine.generate("b", **GREEDY)


@pytest.mark.parametrize(
    ("prompt", "sampling", "message"),
    [
        ("", {}, "the prompt is empty"),
        ([], {}, "the prompt is empty"),
        ([1, 256], {}, "the prompt has the token id 256; this model's ids are 0 to 255"),
        ("a", {"logit_bias": {-1: 1}}, "logit_bias has the token id -1"),
        ("a", {"stop_token_ids": [300]}, "stop_token_ids has the token id 300"),
        pytest.param("a" * CONTEXT, {}, f"has {CONTEXT} tokens, which leaves no room", id="full"),
        pytest.param("a" * 17 * CONTEXT, {}, f"has over {2 * CONTEXT} tokens, and max_context is", id="huge"),
        ("ab", {"max_tokens": CONTEXT}, f"max_tokens must be at most {CONTEXT - 2}, not {CONTEXT}"),
    ],
)
def test_requests_that_do_not_suit_the_model(engine, prompt, sampling, message):
    with pytest.raises(InvalidRequest, match=message):
        engine.generate(prompt, **sampling)


def test_many_streams_on_several_loops_each_get_their_own_answer(engine):
    async def burst(first):
        letters = [97 + (first + index) % 26 for index in range(200)]
        answers = await asyncio.gather(*(parts_of(engine, "a", max_tokens=4, logit_bias={n: 100}) for n in letters))
        return [Delta.join(parts).text for parts in answers] == [chr(letter) * 4 for letter in letters]

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(lambda first: asyncio.run(burst(first)), range(3)))


def test_waiting_tokens_are_joined(engine):
    async def slow_reader():
        stream = engine.stream(Request("a", sampling=SamplingParams(max_tokens=50, **GREEDY)))
        parts = [await anext(stream)]
        await asyncio.to_thread(wait_for, lambda: is_idle(engine))
        return parts + [delta async for delta in stream]

    parts = asyncio.run(slow_reader())
    assert len(parts) <= 2 and len(Delta.join(parts).token_ids) == 50


def test_leaving_or_cancelling_frees_the_request(engine):
    async def leave_and_cancel():
        task = asyncio.create_task(parts_of(engine, "a", **ENDLESS))
        async for _ in engine.stream(Request("b", sampling=SamplingParams(**ENDLESS))):
            if engine.stats().running == 2:
                break
        task.cancel()
        await asyncio.to_thread(wait_for, lambda: is_idle(engine))
        assert task.cancelled()

    asyncio.run(leave_and_cancel())


def test_generate_works_inside_a_running_loop(engine):
    async def notebook():
        return engine.generate("a", logit_bias={98: 100}, max_tokens=2).text

    assert asyncio.run(notebook()) == "bb"


def test_the_life_of_a_worker(tiny_llama, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise SystemExit('the current directory is on the import path')")
    monkeypatch.chdir(tmp_path)
    engine = Engine(tiny_llama, device="cpu", max_context=32, kv_cache_tokens=64, max_restarts=0)
    with pytest.raises(NotReady, match="start the engine first"):
        engine.generate("a")
    others = psutil.Process().children()
    with engine:
        [worker] = set(psutil.Process().children()) - set(others)
        assert os.getsid(worker.pid) != os.getsid(0)  # out of reach of the terminal's Ctrl-C
        assert len(engine.generate("a" * 20, **GREEDY).token_ids) == 12  # the default of 16 shrinks to fit
        assert len(engine.generate("a", **ENDLESS).token_ids) == 31

        async def killed():
            worker.suspend()
            # Far more than the socket holds: submitting must not block the loop.
            stops = [f"{index:200}" for index in range(200)]
            tasks = [asyncio.create_task(parts_of(engine, "a", stop=stops)) for _ in range(100)]
            await asyncio.sleep(0)
            worker.send_signal(signal.SIGKILL)
            return await asyncio.gather(*tasks, return_exceptions=True)

        assert {(type(error), str(error)) for error in asyncio.run(killed())} == {
            (EngineError, "while serving: the worker process was killed by signal SIGKILL, which came from outside")
        }
        assert not engine.ready
        with pytest.raises(NotReady, match="SIGKILL"):
            engine.stats()
    assert not worker.is_running()


def test_a_load_failure_has_the_workers_cause_and_leaves_no_process(tiny_llama, tmp_path):
    shutil.copytree(tiny_llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    others = psutil.Process().children()
    with pytest.raises(CheckpointError, match=r"has no \.safetensors weights"):
        Engine(tmp_path / "model", device="cpu").start()
    assert set(psutil.Process().children()) <= set(others)
