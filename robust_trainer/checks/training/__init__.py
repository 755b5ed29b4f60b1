"""Checks that the run learns, and that its settings do what they say."""
