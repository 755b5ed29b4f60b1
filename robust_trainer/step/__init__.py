"""Guards that act during a training step."""
