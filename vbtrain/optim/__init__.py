"""Running the user's optimizer on shards, and the fp16 loss scale."""
