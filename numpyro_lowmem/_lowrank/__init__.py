"""The low-rank Gaussian: its algebra, its optimiser and its tiled step. Plain NumPyro objects."""
