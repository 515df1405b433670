"""The settings that KServe puts in the environment of an InferenceService with a workerSpec."""

import os
from typing import Any

from smidgen.errors import ConfigError


def worker_spec_keys() -> dict[str, Any]:
    """As config keys. Without RAY_NODE_COUNT, the other variables were not set by KServe and are not for us."""
    if not os.environ.get("RAY_NODE_COUNT"):
        return {}
    nodes, tensor, pipeline = map(_count, ("RAY_NODE_COUNT", "TENSOR_PARALLEL_SIZE", "PIPELINE_PARALLEL_SIZE"))
    if pipeline > 1:
        raise ConfigError(
            f"PIPELINE_PARALLEL_SIZE is {pipeline}, and Smidgen has no pipeline parallelism. For the same GPUs, set "
            f"the workerSpec's tensorParallelSize to {tensor * pipeline} and its pipelineParallelSize to 1"
        )
    keys: dict[str, Any] = {"tensor_parallel": tensor} if os.environ.get("TENSOR_PARALLEL_SIZE") else {}
    return keys | ({"ray_address": "auto"} if nodes > 1 else {})


def _count(name: str) -> int:
    text = os.environ.get(name) or "1"
    if not text.isdecimal() or int(text) < 1:
        raise ConfigError(f"{name} must be a whole number (at least 1), not {text!r}")
    return int(text)
