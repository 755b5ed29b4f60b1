"""What can be learnt from weights, live or in a file."""
