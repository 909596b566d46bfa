"""`LowRankNUTS`, as small pure parts: metric, integrator, trajectory and adaptation."""
