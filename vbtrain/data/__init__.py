"""From positions in the stream of samples to batches."""
