"""Learned centring: a change of variables that takes the funnels out of a hierarchical model."""
