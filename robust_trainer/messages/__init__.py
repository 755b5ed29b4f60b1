"""The wording of each incident that more than one part of the package reports. Nothing here imports torch."""
