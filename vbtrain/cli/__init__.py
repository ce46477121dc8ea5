"""This package has the commands and all terminal output. No other package imports it."""
