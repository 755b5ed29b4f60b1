"""Checks of what a resumed run loses or changes."""
