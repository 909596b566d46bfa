"""Lazy arrays of draws: where their values come from, how to index them and how to reduce them."""
