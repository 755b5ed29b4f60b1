"""Checks that the model can be trained, and that what is saved of it gives it back."""
