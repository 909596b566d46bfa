"""What is kept of each draw, and the road from the device to a store."""
