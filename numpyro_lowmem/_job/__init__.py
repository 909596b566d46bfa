"""The life of one call: its options, its fingerprint, its store, its commits and its end."""
