import dataclasses

import pytest

from robust_trainer import GuardConfig

pytestmark = pytest.mark.stackless


def test_defaults():
    assert dataclasses.asdict(GuardConfig()) == {
        "enabled": True,
        "on_non_finite": "skip",
        "max_consecutive_skips": 10,
        "replay": True,
        "on_spike": "log",
        "max_rollbacks": 0,
        "nan_safe_allreduce": False,
        "severity": {},
        "strict": False,
        "rescue": True,
        "split_on_oom": True,
        "stall_seconds": None,
        "mend": True,
        "samples": "file",
        "auto_resume": True,
        "save_seconds": None,
    }
    with pytest.raises(dataclasses.FrozenInstanceError):
        GuardConfig().replay = False


def test_the_environment_fills_what_is_left_out(monkeypatch):
    monkeypatch.setenv("ROBUST_TRAINER_REPLAY", "Off")
    monkeypatch.setenv("ROBUST_TRAINER_MAX_CONSECUTIVE_SKIPS", " 3 ")
    monkeypatch.setenv("ROBUST_TRAINER_ON_SPIKE", "")
    monkeypatch.setenv("ROBUST_TRAINER_SEVERITY", "spike=ignore, diverged = error,")
    assert GuardConfig() == GuardConfig(
        replay=False, max_consecutive_skips=3, on_spike="log", severity={"spike": "ignore", "diverged": "error"}
    )
    assert GuardConfig(replay=True, max_consecutive_skips=10, severity={}).replay is True


@pytest.mark.parametrize(
    ("field", "value", "text", "valid"),
    [
        ("on_non_finite", "ignore", "ignore", "'skip', 'raise', 'log'"),
        ("enabled", "maybe", "maybe", "True or False"),
        ("max_consecutive_skips", 0, "0", "1 or more"),
        ("max_rollbacks", True, "-1", "0 or more"),
        ("severity", {"spikes": "info"}, "spikes=info", "Did you mean 'spike'"),
        ("save_seconds", 0, "0", "above 0"),
        ("severity", {"spike": "loud"}, "spike", "'ignore', 'info', 'warning', 'error'"),
    ],
)
def test_a_bad_value_lists_the_valid_ones(field, value, text, valid, monkeypatch):
    with pytest.raises(ValueError, match=valid):
        GuardConfig(**{field: value})
    monkeypatch.setenv(f"ROBUST_TRAINER_{field.upper()}", text)
    with pytest.raises(ValueError, match=f"ROBUST_TRAINER_{field.upper()}.*{valid}"):
        GuardConfig()
