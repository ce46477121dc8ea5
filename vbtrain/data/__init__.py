"""This package turns positions in the sample stream into batches."""
