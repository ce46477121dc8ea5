"""A membership decides which workers take part in a step, and gives the training state to those that join late."""
