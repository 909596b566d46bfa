"""`LowMemSVI`, `AutoLowRank` and the minibatch feed."""
