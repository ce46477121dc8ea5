"""Hierarchical all-reduce, with the optimizer sharded or not."""
