"""Which drop-in stands for which stock object, and putting them in NumPyro's place."""
