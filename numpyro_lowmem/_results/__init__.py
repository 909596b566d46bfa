"""Reading a stored run without its model."""
