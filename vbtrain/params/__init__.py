"""This package stores the model's weights and the sums of their gradients."""
