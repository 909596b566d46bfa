"""What can go wrong with a store."""


class StoreError(OSError):
    """A store cannot be read or written: it is damaged, full, too new, or has another writer."""


class ResumeError(ValueError):
    """`if_exists="resume"` found a store that holds a different run. The store is untouched."""
