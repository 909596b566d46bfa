"""`LowMemMCMC`: the compiled advance, the chain methods and resume."""
