"""Whether the run learns."""
