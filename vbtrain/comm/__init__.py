"""This package moves tensors and small messages between workers."""
