"""Experiments on a user's model and batches, for the checks and the mends.

Each leaves no trace, through `no_trace`, and steps aside in one way, by raising `CannotCheck`.
"""
