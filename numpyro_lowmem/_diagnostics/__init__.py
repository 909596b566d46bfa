"""Diagnostics, computed tile by tile."""
