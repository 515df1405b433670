"""What a V2 call to a model that pools means: texts in, and a row of numbers for each out."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from smidgen.contracts.pooling.params import SHARED_SETTINGS, PoolingParams
from smidgen.contracts.pooling.spec import PoolingTask
from smidgen.contracts.request import Delta
from smidgen.contracts.sampling import SETTING_NAMES
from smidgen.contracts.validation import unknown_name
from smidgen.engine import Engine
from smidgen.engine.pooling.calls import check_count, requests_of
from smidgen.errors import InvalidRequest
from smidgen.server.tensors.values import INPUTS, OUTPUTS, POOLED_OUTPUTS, Input, OutputTensors, Spec, read_inputs
from smidgen.server.transport.settings import merge_settings, read_flag, with_adapter

_TEXTS = {"text_input": Spec("BYTES", -1), "input_ids": Spec("INT64", -1)}
_ONE_TEXT = Spec("BYTES")
_INPUTS: dict[PoolingTask, dict[str, Spec]] = {
    "embed": _TEXTS | {"prompt_name": _ONE_TEXT},
    "rerank": _TEXTS | {"query": _ONE_TEXT, "instruction": _ONE_TEXT},
    "classify": _TEXTS,
}
_RESULTS: dict[PoolingTask, str] = {"embed": "embedding", "rerank": "scores", "classify": "scores"}
_COUNTS = "num_input_tokens"
_FOR_GENERATING = {*INPUTS, *OUTPUTS, *SETTING_NAMES} - {
    *_TEXTS,
    _COUNTS,
    *SHARED_SETTINGS,
    *PoolingParams.model_fields,
}


def inputs_of(task: PoolingTask) -> dict[str, Spec]:
    return _INPUTS[task]


def describe_outputs(task: PoolingTask) -> list[dict[str, Any]]:
    shapes = {_RESULTS[task]: [-1] if task == "rerank" else [-1, -1], _COUNTS: [-1]}
    return [{"name": name, "datatype": POOLED_OUTPUTS[name].datatype, "shape": shape} for name, shape in shapes.items()]


def refuse_pooled_outputs(engine: Engine, outputs: Iterable[str]) -> None:
    """For a model that generates."""
    for name in outputs:
        for task, result in _RESULTS.items():
            if name == result:
                engine.check_task(task)


class PoolingCall:
    def __init__(
        self,
        engine: Engine,
        tensors: Iterable[Input],
        parameters: Mapping[str, Any],
        outputs: list[str],
        adapter: str | None,
    ) -> None:
        """`adapter` is the one that was named in place of the model."""
        assert engine.pooling
        task = engine.pooling.task
        self._task = task
        tensors = list(tensors)
        if not _FOR_GENERATING.isdisjoint([*(tensor.name for tensor in tensors), *parameters, *outputs]):
            engine.check_task("generate")
        settings = merge_settings(read_inputs(tensors, _INPUTS[task]), parameters)
        settings.pop("binary_data_output", None)  # the transport's business
        empty_final = "triton_enable_empty_final_response"
        self.wants_empty_final = read_flag(empty_final, settings.pop(empty_final, None))
        known = (_RESULTS[task], _COUNTS)
        self._outputs = list(dict.fromkeys([*outputs, known[0]]))
        for name in self._outputs:
            if name not in known:
                raise InvalidRequest(unknown_name("output", name, known))
        given = {name: settings.pop(name) for name in _TEXTS if name in settings}
        if len(given) != 1:
            raise InvalidRequest("a request needs either text_input or input_ids, and not both")
        [(name, texts)] = given.items()
        kind, kinds = (str, "strings") if name == "text_input" else (int, "whole numbers")
        if isinstance(texts, list) and not set(map(type, texts)) <= {kind}:
            raise InvalidRequest(f"{name} must hold {kinds}")
        check_count(name, texts)
        self.requests = requests_of(task, texts, with_adapter(settings, adapter), name=name)

    def refuse_stream(self, alternative: str) -> None:
        """It has one response, whatever the call."""

    def outputs(self, results: list[Delta]) -> OutputTensors:
        rows = np.array([result.pooled for result in results], np.float32)
        values = {
            _RESULTS[self._task]: rows.ravel() if self._task == "rerank" else rows,
            _COUNTS: np.array([result.num_prompt_tokens for result in results]),
        }
        return {name: values[name] for name in self._outputs}
