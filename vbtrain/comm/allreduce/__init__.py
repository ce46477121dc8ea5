"""This package implements a hierarchical all-reduce, with or without a sharded optimizer."""
