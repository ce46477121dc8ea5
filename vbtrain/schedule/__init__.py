"""What happens at each step: batch sizes, samples and rates. Nothing here imports torch."""
