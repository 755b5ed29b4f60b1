"""The names of the checks whose saved states `checkpoints/` reads. It cannot import the checks, which need torch.

Checkpoints store the states under these names, so they must never change.
"""

IDENTITY = "The comparison of the data and the seed"  # its state has a digest of the training set
MOVEMENT = "The check that the weights move"
POSITION = "The place in the data"  # no check, but like theirs its state differs between ranks
ROLLOUTS = "The check of the rollouts"
