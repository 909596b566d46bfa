"""Where draws live, and the lazy array that reads them. Nothing here knows NumPyro."""
