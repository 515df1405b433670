"""What a request may ask of a model, and its result from the vector that the worker pooled."""

import numpy as np

from smidgen.contracts.pooling.params import PoolingParams
from smidgen.contracts.pooling.spec import Pooling, Task
from smidgen.errors import InvalidRequest

_SMALLEST_NORM = 1e-12  # as in torch
_MODELS: dict[Task, str] = {
    "generate": "generates text",
    "embed": "is an embedding model (call /v1/embeddings)",
    "rerank": "is a reranker (call /v1/rerank)",
    "classify": "is a classifier with several labels (call /classify)",
}
_WISHES: dict[Task, str] = {
    "generate": "generate text",
    "embed": "give embeddings",
    "rerank": "rerank",
    "classify": "classify",
}


def check_task(model: str, served: Task, wanted: Task) -> None:
    """A reranker is also a classifier, with one label."""
    if wanted == served or (served, wanted) == ("rerank", "classify"):
        return
    may_lack_files = served == "generate" and wanted != "classify"
    advice = f". If it was trained to, set task: {wanted} in its config" if may_lack_files else ""
    raise InvalidRequest(f"the model {model} {_MODELS[served]}, so it cannot {_WISHES[wanted]}{advice}")


def check_dimensions(params: PoolingParams, width: int) -> None:
    if params.dimensions and params.dimensions > width:
        raise InvalidRequest(f"dimensions must be at most {width} for this model, not {params.dimensions}")


def result_of(pooled: np.ndarray, pooling: Pooling, params: PoolingParams) -> np.ndarray:
    """A shortened embedding is normalized after the cut, as OpenAI's are."""
    vector = pooled[: params.dimensions or pooling.dimensions]
    if not (pooling.is_activated if params.use_activation is None else params.use_activation):
        return vector
    if pooling.activation == "normalize":
        return vector / max(float(np.linalg.norm(vector)), _SMALLEST_NORM)
    if pooling.activation == "sigmoid":
        return np.exp(-np.logaddexp(0, -vector))
    return np.exp(vector - np.logaddexp.reduce(vector))
