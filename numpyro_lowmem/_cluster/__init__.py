"""Running tasks on the user's executor, whose workers write under the client's lease."""
