"""The keys that the guard adds to a trainer's logs."""

FRAC_LOSS = "frac_non_finite_loss"
FRAC_GRAD = "frac_non_finite_grad"
FRAC_REWARD = "frac_non_finite_reward"
SKIPPED_STEPS = "skipped_steps"
WARNINGS = "guard_warnings"
ERRORS = "guard_errors"


def is_guard_key(key: str) -> bool:
    """Whether the guard added this key to a log, with or without an evaluation's prefix."""
    return key in (SKIPPED_STEPS, WARNINGS, ERRORS) or key.endswith((FRAC_LOSS, FRAC_GRAD, FRAC_REWARD))
