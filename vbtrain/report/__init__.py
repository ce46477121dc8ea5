"""This package writes the HTML report. It reads run folders and does not import torch."""
