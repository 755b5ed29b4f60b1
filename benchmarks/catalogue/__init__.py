"""The faults and healthy runs that `benchmarks.faults` judges."""

from . import checkpoints, data, healthy, rewards, steps, weights

FAULTS = [*steps.FAULTS, *weights.FAULTS, *data.FAULTS, *checkpoints.FAULTS, *rewards.FAULTS]
HEALTHY = healthy.RUNS
