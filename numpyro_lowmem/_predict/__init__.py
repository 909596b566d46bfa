"""Prediction, log-likelihoods and LOO, a batch of draws at a time."""
