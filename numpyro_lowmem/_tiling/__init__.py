"""Cutting a JAX program into loops over chunks of rows. It knows nothing of NumPyro."""
