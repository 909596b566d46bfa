"""A traced function with its constants, what identifies it, and compiling it."""
