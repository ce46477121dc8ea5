"""Processes: starting workers, replacing them, and joining launches of several nodes."""
