"""What a training script calls on a whole job or a whole model."""
