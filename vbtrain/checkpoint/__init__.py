"""Save and load checkpoints: safetensors parts with a versioned JSON manifest. docs/checkpoints.md has the format."""
