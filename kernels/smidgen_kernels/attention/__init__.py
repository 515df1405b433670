"""Causal grouped-query attention over the paged cache."""
