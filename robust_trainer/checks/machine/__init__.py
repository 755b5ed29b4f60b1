"""Checks that the device computes rightly, and that the disk has room."""
