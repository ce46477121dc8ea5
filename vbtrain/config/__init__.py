"""From YAML to checked settings, with errors that name the file and line. Nothing here imports torch."""
