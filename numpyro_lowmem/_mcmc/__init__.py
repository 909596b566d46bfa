"""`LowMemMCMC`: sampling in blocks, with any kernel and chain method, and resuming."""
