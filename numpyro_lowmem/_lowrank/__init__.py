"""The low-rank Gaussian: its algebra, its optimiser and its tiled update."""
