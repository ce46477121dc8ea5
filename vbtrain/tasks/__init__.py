"""This package has the built-in models, data sets and losses, and loads those of users."""
