"""Drop-in trainers."""
