"""How a model pools. The engine, the workers and the planner each read it from the checkpoint."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from smidgen.contracts.config import ModelConfig

PoolingTask = Literal["embed", "rerank", "classify"]
Task = Literal["generate", PoolingTask]
PoolingMode = Literal["lasttoken", "mean", "weightedmean", "cls"]  # under the names of sentence-transformers
OutputActivation = Literal["normalize", "sigmoid", "softmax"]


@dataclass(frozen=True)
class ScoreHead:
    """The tensor `score` of a sequence-classification model."""

    labels: tuple[str, ...]
    pad_id: int | None  # transformers scores the last token that is not this one


@dataclass(frozen=True)
class LogitScore:
    """A causal model's logit of one token, less that of any other. Each is an id, or spelt as in the vocabulary."""

    true: int | str
    false: int | str | None


@dataclass(frozen=True, kw_only=True)
class Dense:
    """A linear layer after the pooling, with weights in a file of its own."""

    weights: Path
    inputs: int
    outputs: int
    has_bias: bool
    activation: str  # a class of torch.nn


@dataclass(frozen=True, kw_only=True)
class InputForm:
    """How a text, or a query and a document, become the model's prompt."""

    uses_template: bool | None = None  # None: the checkpoint does not say
    content_in_parts: bool = False  # the template takes a message's content as a list
    template_options: dict[str, Any] = field(default_factory=dict)
    prompts: dict[str, str] = field(default_factory=dict)  # by name; each goes before a text
    default_prompt: str = ""
    pools_prompt: bool = True
    lower_case: bool = False
    max_tokens: int | None = None  # beyond these, sentence-transformers would cut a text


@dataclass(frozen=True, kw_only=True)
class Pooling:
    task: PoolingTask
    mode: PoolingMode = "lasttoken"
    head: ScoreHead | LogitScore | None = None
    dense: tuple[Dense, ...] = ()
    activation: OutputActivation  # of the result
    is_activated: bool = True  # unless a request says
    dimensions: int | None = None  # likewise
    form: InputForm = field(default=InputForm(), compare=False)

    @property
    def needs_every_token(self) -> bool:
        """The prefix cache keeps no hidden states, so it is of no use then."""
        return self.mode != "lasttoken"

    def uses_prefix_cache(self, config: ModelConfig) -> bool:
        """Texts to embed seldom begin alike, and naming their pages would be half of the scheduler's work."""
        is_useful = self.task != "embed" or bool(config.model_fields_set & {"prefix_cache", "host_cache_mib"})
        return config.prefix_cache and is_useful and not self.needs_every_token

    def weight_count(self, hidden_size: int) -> int:
        """Of all that follows the decoder."""
        rows = 0
        if isinstance(self.head, ScoreHead):
            rows = len(self.head.labels)
        elif self.head:
            rows = 1 if self.head.false is None else 2
        return rows * hidden_size + sum(each.outputs * (each.inputs + each.has_bias) for each in self.dense)
