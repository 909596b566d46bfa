"""`BatchedPredictive`, `log_likelihood` and `loo`."""
