"""What follows the decoder in a model that pools: a score head, two rows of the causal head, or Dense modules."""

from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

from smidgen.checkpoint import Axis, Checkpoint
from smidgen.checkpoint.tensors import Tensors
from smidgen.contracts.pooling.spec import Dense, LogitScore, ScoreHead
from smidgen.errors import CheckpointError, ConfigError
from smidgen.files.model_folder import read_json
from smidgen.model.spec import ModelSpec

_SCORE = "score"


class _Linear(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None = None
    activation: torch.nn.Module = torch.nn.Identity()


class PoolingHead:
    """Every rank holds it whole, in float32, whatever its format: it is small, and sees one vector of each request."""

    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint) -> None:
        assert spec.pooling
        self._head = spec.pooling.head
        self._logit_cap = spec.logit_cap
        self._linears = []
        if isinstance(self._head, ScoreHead):
            score = checkpoint.stored_weight(_SCORE, Axis(len(self._head.labels)), Axis(spec.hidden_size))
            self._linears.append(_Linear(score.dequantize().float()))
        elif self._head:
            self._linears.append(_Linear(_token_rows(self._head, spec, checkpoint)))
        self.width = len(self._head.labels) if isinstance(self._head, ScoreHead) else 1  # of its result
        if self._head is None:
            self.width = spec.hidden_size
        for dense in spec.pooling.dense:
            self._linears.append(_read_dense(dense, self.width, checkpoint.tensors.device))
            self.width = dense.outputs
        for unused in (spec.names_in(checkpoint).head, _SCORE):
            checkpoint.ignore(f"{unused}.")

    @property
    def nbytes(self) -> int:
        return sum(
            linear.weight.nbytes + (0 if linear.bias is None else linear.bias.nbytes) for linear in self._linears
        )

    def __call__(self, pooled: torch.Tensor) -> torch.Tensor:
        x = pooled.float()
        for weight, bias, activation in self._linears:
            x = activation(F.linear(x, weight, bias))
        if not isinstance(self._head, LogitScore):
            return x
        if cap := self._logit_cap:
            x = torch.tanh(x / cap) * cap
        return x if self._head.false is None else x[:, :1] - x[:, 1:]


def _token_rows(score: LogitScore, spec: ModelSpec, checkpoint: Checkpoint) -> torch.Tensor:
    """The rows of the causal head for the true token, and for any false one."""
    tokens = [token for token in (score.true, score.false) if token is not None]
    vocabulary = _vocabulary(checkpoint.tensors.folder) if isinstance(score.true, str) else {}
    ids = [vocabulary.get(token, -1) if isinstance(token, str) else token for token in tokens]
    for token, token_id in zip(tokens, ids, strict=True):
        if not 0 <= token_id < spec.vocab_size:
            raise ConfigError(f"the score is the logit of {token!r}, which is no token of the model: set score_tokens")
    names = spec.names_in(checkpoint)
    is_embedding = spec.is_tied and not checkpoint.holds(names.head)
    head = names.under_root(names.embedding) if is_embedding else names.head
    hidden = Axis(spec.hidden_size)
    weights = [checkpoint.stored_weight(head, Axis(spec.vocab_size, torch.tensor([each])), hidden) for each in ids]
    return torch.cat([weight.dequantize().float() for weight in weights])


def _vocabulary(folder: Path) -> dict[str, int]:
    """A worker has no tokenizer."""
    if not (folder / "tokenizer.json").exists():
        return read_json(folder / "vocab.json")
    source = folder / "tokenizer.json"
    stored = read_json(source)
    try:
        entries = stored["model"]["vocab"]
        ordinary = entries if isinstance(entries, dict) else {entry[0]: index for index, entry in enumerate(entries)}
        return ordinary | {token["content"]: token["id"] for token in stored.get("added_tokens", ())}
    except (KeyError, TypeError, IndexError):
        raise CheckpointError(f"{source} has no vocabulary") from None


def _read_dense(dense: Dense, inputs: int, device: torch.device) -> _Linear:
    tensors = Tensors(dense.weights.parent, device, [dense.weights])
    weight = tensors.read("linear.weight", (dense.outputs, inputs)).float()
    bias = tensors.read("linear.bias", (dense.outputs,)).float() if dense.has_bias else None
    return _Linear(weight, bias, getattr(torch.nn, dense.activation)())
