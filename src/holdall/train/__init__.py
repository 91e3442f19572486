"""Training a model: its loss, gradients and optimizer as one planned graph."""
