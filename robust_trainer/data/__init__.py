"""Checks that the model sees the data: rows, packing, labels and the isolation of packed documents."""
