"""The names by which users know the kernels, as in `triton.attention`."""

KINDS = ("gluon", "triton", "numba")
_ON_A_GPU = ("triton",)
_ANYWHERE = ("triton", "numba")
OPERATIONS = {  # each with the kinds of kernel that it has
    "accept": _ON_A_GPU,
    "activation": _ANYWHERE,
    "attention": KINDS,
    "dense_matmul": _ANYWHERE,
    "expert_combine": _ON_A_GPU,
    "expert_dispatch": _ON_A_GPU,
    "expert_matmul": ("gluon", "triton"),
    "expert_route": _ON_A_GPU,
    "few_rows_matmul": ("gluon",),
    "float_matmul": KINDS,
    "fp8_expert_matmul": ("gluon", "triton"),
    "fp8_matmul": ("gluon", "triton"),
    "fp8_over_4_bits": ("gluon", "triton"),
    "gated_delta": _ANYWHERE,
    "gather": _ON_A_GPU,
    "head_screen": _ON_A_GPU,
    "int_matmul": KINDS,
    "lora": _ON_A_GPU,
    "mamba": _ANYWHERE,
    "mla": ("gluon", "triton"),
    "norm": _ANYWHERE,
    "output_gate": _ON_A_GPU,
    "qk_norm": _ON_A_GPU,
    "rope": _ANYWHERE,
    "sample": _ANYWHERE,
}
ALL = "all"


def kernel_name(kind: str, operation: str) -> str:
    return f"{kind}.{operation}"


def names_for(kind: str, operation: str) -> set[str]:
    """Any of these in `disable_kernels` turns that kernel off."""
    return {ALL, kind, operation, kernel_name(kind, operation)}


SHORT_NAMES = (ALL, *KINDS, *OPERATIONS)
NAMES = (*SHORT_NAMES, *(kernel_name(kind, operation) for operation, kinds in OPERATIONS.items() for kind in kinds))
