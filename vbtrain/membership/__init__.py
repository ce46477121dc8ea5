"""Who takes part in a step, and how a newcomer catches up."""
