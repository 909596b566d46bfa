"""`chunked`: a model's log density, and all else that it computes, a chunk of rows at a time."""
