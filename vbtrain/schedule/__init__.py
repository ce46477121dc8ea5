"""This package decides each step's batch size, samples and learning rate. Nothing here imports torch."""
