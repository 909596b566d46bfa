"""Where draws live: in memory, or in Zarr on a disk or in a bucket. Nothing here knows NumPyro."""
