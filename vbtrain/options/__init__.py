"""Declare the options that both the config and the lower layers use. Nothing here imports torch."""
