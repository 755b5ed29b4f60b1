"""Automatic resume: what makes two attempts the same job, how the last one ended, and whether to go on from it."""
