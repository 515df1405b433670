"""The names by which users know the kernels, as in `triton.attention`."""

KINDS = ("gluon", "triton", "numba")
OPERATIONS = (
    "activation",
    "attention",
    "dense_matmul",
    "expert_combine",
    "expert_dispatch",
    "expert_matmul",
    "expert_route",
    "float_matmul",
    "fp8_matmul",
    "gather",
    "int_matmul",
    "lora",
    "norm",
    "rope",
    "sample",
)
ALL = "all"


def kernel_name(kind: str, operation: str) -> str:
    return f"{kind}.{operation}"


def names_for(kind: str, operation: str) -> set[str]:
    """Any of these in `disable_kernels` turns that kernel off."""
    return {ALL, kind, operation, kernel_name(kind, operation)}


SHORT_NAMES = (ALL, *KINDS, *OPERATIONS)
NAMES = (*SHORT_NAMES, *(kernel_name(kind, operation) for kind in KINDS for operation in OPERATIONS))
