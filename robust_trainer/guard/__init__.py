"""One call of `train()`, from top to bottom."""
