"""This package starts worker processes, replaces those that fail, and joins the launchers of several nodes."""
