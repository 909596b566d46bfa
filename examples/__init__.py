"""Runnable examples. The benchmarks import their models."""
