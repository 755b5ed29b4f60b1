"""A reading of the generators is their present state, whatever has moved them."""

import random

import numpy as np
import pytest

from robust_trainer.runtime.randomness import Generators

MOVES = [
    lambda: None,
    random.random,
    lambda: random.gauss(0, 1),  # every second one comes from a cache
    lambda: random.seed(1),
    np.random.random,
    np.random.standard_normal,
]


@pytest.mark.parametrize("seed", range(10))
def test_a_reading_is_the_present_state(seed):
    rng, generators = random.Random(seed), Generators([])
    readings = [generators.state()]
    for _ in range(60):
        rng.choice([*MOVES, rng.choice(readings).restore])()
        readings.append(generators.state())
        assert readings[-1].python == random.getstate()
        np.testing.assert_equal(readings[-1].numpy, np.random.get_state(legacy=False))
