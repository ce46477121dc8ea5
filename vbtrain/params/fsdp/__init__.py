"""This package trains models that are too large for one worker, using torch's `fully_shard`."""
