"""Options, the memory budget, devices, progress and signals."""
