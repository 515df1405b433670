from smidgen_kernels.attention_plan import Plan, PlanShape  # noqa: F401
