"""The HTML report. It reads run folders and imports no torch."""
