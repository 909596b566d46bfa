"""Choosing what to keep of each draw, and writing blocks of draws to memory or a store."""
