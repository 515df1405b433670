"""Reorder the columns of activations, for weights whose inputs were sorted by group."""
