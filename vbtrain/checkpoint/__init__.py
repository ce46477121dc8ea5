"""Checkpoints: safetensors parts under a versioned JSON manifest. docs/checkpoints.md has the format."""
