"""Load YAML into validated settings, with errors that name the file and line. Nothing here imports torch."""
