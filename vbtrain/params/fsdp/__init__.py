"""Models larger than one worker, on torch's `fully_shard`."""
