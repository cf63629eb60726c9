"""Running one step: from the core's message to tensors, and through the model."""
