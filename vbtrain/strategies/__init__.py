"""A strategy decides how the model's replicas are updated in a step, and when they synchronize."""
