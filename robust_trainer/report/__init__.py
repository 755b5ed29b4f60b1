"""The diagnosis of a run from the files that it left. Imports no torch."""
