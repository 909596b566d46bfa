"""Estimating a call's memory before it runs, and chunking or refusing one that does not fit."""
