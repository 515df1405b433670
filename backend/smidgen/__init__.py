"""Smidgen serves quantized language models."""
