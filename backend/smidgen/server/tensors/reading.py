"""A V2 call, read as its model takes it."""

from collections.abc import Iterable, Mapping
from typing import Any

from smidgen.engine import Engine
from smidgen.server.tensors.call import InferCall
from smidgen.server.tensors.pooling import PoolingCall, refuse_pooled_outputs
from smidgen.server.tensors.values import Input, read_inputs

Call = InferCall | PoolingCall


def call_for(
    engine: Engine, tensors: Iterable[Input], parameters: Mapping[str, Any], outputs: list[str], adapter: str | None
) -> Call:
    if engine.pooling:
        return PoolingCall(engine, tensors, parameters, outputs, adapter)
    refuse_pooled_outputs(engine, outputs)
    return InferCall(read_inputs(tensors), parameters, outputs, adapter=adapter)
