"""The table from each stock object to its drop-in, and `install`, which applies it."""
