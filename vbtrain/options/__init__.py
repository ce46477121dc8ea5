"""Options that both the config and the parts beneath it use. Nothing here imports torch."""
