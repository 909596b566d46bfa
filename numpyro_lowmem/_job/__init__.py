"""The life cycle of one call: its options, fingerprint, store, commits and interruption."""
