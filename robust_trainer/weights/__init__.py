"""Reads weights, live or in a file: scans them for NaN, and compares them with a save or between ranks."""
