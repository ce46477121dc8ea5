"""Who holds the weights and the gradient sums."""
