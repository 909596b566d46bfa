"""Tracing models into jaxprs, and analysing, hashing and compiling those traces."""
