"""Normalize queries and keys, rotate them by their positions, and write keys and values to the paged cache."""
