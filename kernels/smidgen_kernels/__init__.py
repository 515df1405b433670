"""Kernels that know only tensors. Each operation has its torch reference beside its fast forms."""
