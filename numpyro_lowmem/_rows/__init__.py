"""Columns of data: lazy Parquet files, codes for text, and the check for JAX's 32 bits."""
