"""Which kernel runs each operation. A fast kernel is used only after it has matched its reference on this device."""

from smidgen.ops.bound import Ops
from smidgen.ops.norm import NormShape
from smidgen.ops.selector import Selector
from smidgen.ops.target import Target
from smidgen_kernels.activation.reference import Activation
from smidgen_kernels.attention.planner import Span, make_plan, room_for, spans_of
from smidgen_kernels.attention.reference import Scoring
from smidgen_kernels.attention_plan import Plan, PlanShape
from smidgen_kernels.norm.reference import Norm
from smidgen_kernels.paging import PagedBatch, Prefill
from smidgen_kernels.qk_norm.reference import QkNorm
from smidgen_kernels.recurrence.runs import Accepted, StateBatch
from smidgen_kernels.rope.reference import HeadOptions, Projected, QueryScale
from smidgen_kernels.sampling.reference import INVALID_TOKEN, SamplingTensors

__all__ = [
    "INVALID_TOKEN",
    "Accepted",
    "Activation",
    "HeadOptions",
    "Norm",
    "NormShape",
    "Ops",
    "PagedBatch",
    "Plan",
    "PlanShape",
    "Prefill",
    "Projected",
    "QkNorm",
    "QueryScale",
    "SamplingTensors",
    "Scoring",
    "Selector",
    "Span",
    "StateBatch",
    "Target",
    "make_plan",
    "room_for",
    "spans_of",
]
