"""Scores the same few rows before and after training, and judges the model against a baseline."""
