from smidgen_kernels.experts.reference import combine, dispatch, each_expert, route

__all__ = ["combine", "dispatch", "each_expert", "route"]
