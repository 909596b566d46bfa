"""Rows in files and in minibatches: reading them, and what narrowing and coding do to them."""
