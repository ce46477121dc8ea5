"""One step of training: data, gradients, precision and the optimizer."""
