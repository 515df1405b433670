"""Structured output: what the engine and the worker share, and the process that tries each grammar first."""
