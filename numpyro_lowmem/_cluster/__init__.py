"""The user's executor, and how its workers write to a store under the client's claim."""
