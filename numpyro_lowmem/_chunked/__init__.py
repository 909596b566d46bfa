"""Compute NumPyro models a chunk of rows at a time, with the transformation in `_tiling`."""
