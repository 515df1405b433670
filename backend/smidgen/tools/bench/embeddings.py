"""The rate at which a server embeds texts through /v1/embeddings, with its tokenizing and its JSON."""

import base64
import contextlib
import http.client
import json
import random
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from smidgen.contracts.config import ModelConfig
from smidgen.engine.download import model_folder
from smidgen.engine.text.tokenizer import Tokenizer
from smidgen.errors import ConfigError, EngineError
from smidgen.system.channels import LOOPBACK
from smidgen.tools.bench.server_process import MODEL_NAME, ready_server

CLIENTS = 8
CALLS = 64  # in a run
TEXTS_PER_CALL = 32
QUERY_TOKENS = 16

_QUERIES = 20
_CHECKED_TEXTS = 4
_LEAST_COSINE = 0.99
_TIMEOUT = 600


class Texts:
    """Of random words, each one token. No two begin alike, so the prefix cache has nothing for them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._added = len(tokenizer.encode_whole(""))
        spelt = tokenizer.decode_whole(sorted(tokenizer.ordinary_tokens(tokenizer).values()))
        self._words = re.findall(r" [a-z]{2,}(?= )", spelt)
        self._random = random.Random(0)
        if not self._words:
            raise ConfigError("--embed makes its texts of the model's words, and its vocabulary has none")

    def some(self, count: int, tokens: int) -> list[str]:
        return ["".join(self._random.choices(self._words, k=max(tokens - self._added, 1))) for _ in range(count)]


def measure_embeddings(config: ModelConfig, tokens: int, runs: int, *, is_shape: bool) -> dict[str, Any]:
    folder = model_folder(config)
    tokenizer = Tokenizer(folder)
    texts = Texts(tokenizer)
    with ready_server(config) as server:
        port = server.http_port
        timed_run(port, texts, tokens, "float", calls=CLIENTS)
        report: dict[str, Any] = {"device": server.device(), "tokens": tokens}
        for encoding in ("float", "base64"):
            timed = [timed_run(port, texts, tokens, encoding, calls=CALLS) for _ in range(runs)]
            report[f"{encoding}_tokens_per_second"] = statistics.median(rate for rate, _ in timed)
        report["query_seconds"] = query_seconds(port, texts)
        checked = timed[-1][1]
        alone = [_vectors(_post(port, _body([text], "float")), 1)[0][0] for text in checked]
    served = np.array(list(checked.values()))
    report["cosine_alone"] = least_cosine(served, np.array(alone), "the same texts alone")
    if is_shape and config.quantization == "auto":
        expected = by_transformers(folder, [tokenizer.encode_whole(text) for text in checked])
        report["cosine_transformers"] = least_cosine(served, expected, "transformers")
    return report


def timed_run(port: int, texts: Texts, tokens: int, encoding: str, *, calls: int) -> tuple[float, dict[str, Any]]:
    """Tokens a second, and the vectors of a few of the texts. The clients write and read JSON outside that time."""
    inputs = [texts.some(TEXTS_PER_CALL, tokens) for _ in range(calls)]
    bodies = [_body(each, encoding) for each in inputs]
    with ThreadPoolExecutor(CLIENTS) as clients:
        began = time.perf_counter()
        replies = list(clients.map(partial(_post, port), bodies))
        seconds = time.perf_counter() - began
    vectors, counts = zip(*(_vectors(reply, TEXTS_PER_CALL) for reply in replies), strict=True)
    places = [divmod(place, TEXTS_PER_CALL) for place in random.sample(range(calls * TEXTS_PER_CALL), _CHECKED_TEXTS)]
    return sum(counts) / seconds, {inputs[call][index]: vectors[call][index] for call, index in places}


def query_seconds(port: int, texts: Texts) -> float:
    seconds = []
    for query in texts.some(_QUERIES, QUERY_TOKENS):
        began = time.perf_counter()
        _post(port, _body([query], "base64"))
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def least_cosine(served: np.ndarray, expected: np.ndarray, source: str) -> float:
    """Raises unless each vector is near its own, and far nearer than to any other text's."""
    cosines = _normalized(served) @ _normalized(expected).T
    own = cosines.diagonal().min()
    other = cosines[~np.eye(len(cosines), dtype=bool)].max()
    if not (own >= _LEAST_COSINE and 1 - own < (1 - other) / 4):
        raise EngineError(f"the vectors differ from those of {source}: cosine {own:.5f}, and {other:.5f} between texts")
    return float(own)


def by_transformers(folder: Path, prompts: list[list[int]]) -> np.ndarray:
    """Each last hidden state, in float32 on the CPU."""
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return np.array([model(torch.tensor([ids])).last_hidden_state[0, -1].numpy() for ids in prompts])


def print_embeddings(console: Console, report: dict[str, Any]) -> None:
    console.print(
        f"{CLIENTS} clients, each call with {TEXTS_PER_CALL} texts of {report['tokens']} tokens, on {report['device']}"
    )
    for encoding in ("float", "base64"):
        console.print(f"  as {encoding}: {report[f'{encoding}_tokens_per_second']:,.0f} tokens a second")
    console.print(f"One query of {QUERY_TOKENS} tokens: {1e3 * report['query_seconds']:.1f} ms")
    for key, source in (("cosine_alone", "the same texts alone"), ("cosine_transformers", "transformers in float32")):
        if key in report:
            console.print(f"Least cosine with {source}: {report[key]:.5f}")


def _normalized(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)


def _body(texts: list[str], encoding: str) -> bytes:
    return json.dumps({"model": MODEL_NAME, "input": texts, "encoding_format": encoding}).encode()


def _post(port: int, body: bytes) -> bytes:
    with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port, timeout=_TIMEOUT)) as connection:
        connection.request("POST", "/v1/embeddings", body)
        response = connection.getresponse()
        reply = response.read()
    if response.status != http.HTTPStatus.OK:
        raise EngineError(f"/v1/embeddings answered {response.status}: {reply.decode():.1000}")
    return reply


def _vectors(reply: bytes, count: int) -> tuple[np.ndarray, int]:
    """And how many tokens they took."""
    parsed = json.loads(reply)
    given = [entry["embedding"] for entry in parsed["data"]]
    decoded = [np.frombuffer(base64.b64decode(each), "<f4") if isinstance(each, str) else each for each in given]
    vectors = np.array(decoded, np.float32)
    if [entry["index"] for entry in parsed["data"]] != list(range(count)) or not np.isfinite(vectors).all():
        raise EngineError(f"a reply lacks a vector of numbers for each of its {count} texts")
    return vectors, parsed["usage"]["prompt_tokens"]
