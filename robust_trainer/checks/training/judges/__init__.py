"""The judgements on what `first_step` has seen: one module for each code."""
