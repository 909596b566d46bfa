"""Columns of data: data frames, lazy Parquet files, codes for text, and the float32 check."""
