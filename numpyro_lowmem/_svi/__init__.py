"""Variational inference: `LowMemSVI`, `AutoLowRank` and the drop-in autoguides."""
