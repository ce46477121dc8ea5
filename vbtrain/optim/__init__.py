"""This package runs the user's optimizers, on shards where they allow it, and holds the fp16 loss scale."""
