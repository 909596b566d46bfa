"""`LowMemSVI`, `AutoLowRank`, the low-rank algebra and the minibatch feed."""
