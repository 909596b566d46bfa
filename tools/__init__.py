"""Checks against other people's code, which is never part of this repository."""
