"""Mends of the wrong results that upstream gives: one module for each, under `GuardConfig.mend`."""
