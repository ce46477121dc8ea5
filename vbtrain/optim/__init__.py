"""Running the user's optimizers, on shards where they allow it, and the fp16 loss scale."""
