"""Rotate queries and keys by their positions, and write keys and values to the paged cache."""
