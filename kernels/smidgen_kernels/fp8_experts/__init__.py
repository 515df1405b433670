"""Stacked FP8 experts, each times its own rows, which are rounded to FP8 too."""
