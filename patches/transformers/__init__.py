"""What holds for every transformers model: registration, masks, the forward pass and the loss."""
