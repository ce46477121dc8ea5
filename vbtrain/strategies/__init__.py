"""What replicas do with a step, and when all of them agree on it."""
