"""Fingerprints, which tell whether a store holds the same call, so that it may be resumed."""
