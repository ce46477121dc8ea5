"""Decentralised training: each worker updates its own replica and mixes it with its neighbours."""
