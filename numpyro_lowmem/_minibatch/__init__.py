"""Minibatches for `fit`: loading them, and scaling their likelihood to all the rows."""
