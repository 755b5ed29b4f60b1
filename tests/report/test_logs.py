"""Each rule for logs, beside the nearest healthy case."""

import csv

import pytest

from kit.real import RUNS
from tests.report.folders import GUARDED, INF, NAN, alarms, changed, history, report, rl_history, without, write_log

pytestmark = pytest.mark.stackless

SFT, RL, OURS = history(), rl_history(), history(**GUARDED)
OLD = without(SFT, "grad_norm")
FALLING = [row | {"loss": 3 * 0.85**i} for i, row in enumerate(SFT)]
SILENT = {"reward_std": 0.0, "frac_reward_zero_std": 1.0, "grad_norm": 0.0}
CUT = {"completions/clipped_ratio": 1.0, "completions/max_length": 256.0}
SPARSE = [row if row["step"] % 10 == 0 else row | SILENT for row in rl_history(every=1)]

FAULTY = {
    "hidden NaN": (changed(SFT, 200, loss=0.0, grad_norm=NAN), "non_finite_weights", 200),
    "hidden NaN in the last row": (changed(SFT, 400, loss=0.0, grad_norm=NAN), "non_finite_weights", 400),
    "hidden NaN from the start": (changed(SFT, 0, loss=0.0, grad_norm=NAN), "non_finite_weights", 10),
    "hidden NaN before norms were logged": (changed(OLD, 200, loss=0.0), "non_finite_weights", 200),
    "hidden NaN under a stuck norm": (changed(SFT, 200, loss=0.0, grad_norm=1.414), "non_finite_weights", 200),
    "hidden NaN in RL": (changed(RL, 200, grad_norm=NAN), "non_finite_weights", 200),
    "open NaN": (changed(OLD, 200, loss=NAN), "non_finite_weights", 200),
    "NaN in the total only": ([{"step": 9, "train_loss": NAN}], "non_finite_weights", 9),
    "a scaler that never recovers": (changed(SFT, 200, grad_norm=INF), "skip_limit", 200),
    "a scaler that skips most steps": (changed(SFT, 50, 350, grad_norm=INF), "step_skipped", 50),
    "no labels": (changed(SFT, 0, loss=0.0, grad_norm=0.0), "no_supervised_tokens", 10),
    "no labels, guarded": (changed(OURS, 0, loss=0.0, grad_norm=0.0), "no_supervised_tokens", 10),
    "never a loss, guarded": (
        changed(OURS, 0, loss=0.0, grad_norm=0.0, frac_non_finite_loss=1.0),
        "no_supervised_tokens",
        10,
    ),
    "NaN in the last evaluation": ([*SFT, {"step": 400, "eval_loss": NAN}], "non_finite_eval", 400),
    "no step": ([{"step": 0, "train_loss": 0.0}], "no_training_steps", 0),
    "no step and no row": ([], "no_training_steps", 0),
    "rate 0": (changed(SFT, 0, learning_rate=0.0), "weights_unchanged", 10),
    "a schedule that ends early": (changed(SFT, 200, learning_rate=0.0), "weights_unchanged", 200),
    "divergence": (changed(SFT, 200, loss=8.0), "diverged", 220),
    "a run stopped as it exploded": (changed(SFT, 390, loss=40.0), "diverged", 400),
    "a run stopped ten steps in": (changed(history(every=1), 391, loss=40.0), "diverged", 400),
    "divergence after the first row": (changed(OLD, 20, loss=8.0), "diverged", 40),
    "a norm that calms over a ruined loss": (
        changed(changed(SFT, 200, 260, grad_norm=90.0), 250, loss=2.0),
        "diverged",
        230,
    ),
    "divergence in RL": (changed(RL, 200, grad_norm=500.0), "diverged", 230),
    "a sparse reward that stays where it was": (SPARSE, "no_reward_signal", 400),
    "no signal": (changed(RL, 200, **SILENT), "no_reward_signal", 240),
    "no signal in a short run": (rl_history(12, 1, **SILENT), "no_reward_signal", 12),
    "no signal, old TRL": (without(rl_history(**SILENT), "frac_reward_zero_std"), "no_reward_signal", 50),
    "no signal but rounding": (rl_history(reward_std=6e-8, frac_reward_zero_std=0.0), "no_reward_signal", 50),
    "no signal within groups": (rl_history(frac_reward_zero_std=1.0), "no_reward_signal", 50),
    "truncation": (rl_history(**CUT), "completions_truncated", 30),
    "guarded, skips": (changed(OURS, 200, skipped_steps=2), "step_skipped", 200),
    "guarded, all skipped": (changed(OURS, 400, skipped_steps=400), "skip_limit", 400),
    "guarded, bad rewards": (changed(OURS, 50, 50, frac_non_finite_reward=0.1), "non_finite_reward", 50),
    "guarded, bad evaluation": (changed(OURS, 50, 50, eval_a_frac_non_finite_loss=0.1), "non_finite_eval", 50),
    "guarded, told to apply NaN": (
        changed(OURS, 200, grad_norm=NAN, frac_non_finite_loss=1.0, frac_non_finite_grad=1.0),
        "non_finite_weights",
        200,
    ),
}

HEALTHY = {
    "a plateau": SFT,
    "GRPO's zero loss": RL,
    "GRPO's growing loss": changed(RL, 200, loss=30.0),
    "an overflow": changed(SFT, 200, 200, grad_norm=INF),
    "an overflow in the last row": changed(SFT, 400, grad_norm=NAN),
    "an overflow in the last row of GRPO": changed(RL, 400, grad_norm=NAN),
    "a NaN loss that the scaler absorbed": changed(SFT, 200, 200, loss=0.0, grad_norm=NAN),
    "a scaler's first steps": changed(history(12, 1), 0, grad_norm=NAN, learning_rate=0.0),
    "a broken norm in a run that learns": changed(FALLING, 0, grad_norm=NAN),
    "masked batches": changed(SFT, 300, loss=NAN),
    "a loss that rounds to 0": without(changed(FALLING, 380, loss=0.0), "grad_norm"),
    "a loss of 0 with a fine evaluation": [*changed(OLD, 200, loss=0.0), {"step": 400, "eval_loss": 0.001}],
    "a loss of 0 with live gradients": changed(SFT, 0, loss=0.0),
    "an early NaN evaluation": [*changed(SFT, 10, 10, eval_loss=NAN), {"step": 400, "eval_loss": 1.0}],
    "fewer steps than logging_steps": [{"step": 9, "train_loss": 1.0}],
    "a schedule's first and last step": changed(history(2, 1), 0, learning_rate=0.0),
    "a schedule's tail": changed(SFT, 390, learning_rate=0.0),
    "rate 0 for the first group only": changed(FALLING, 0, learning_rate=0.0),
    "a lone spike": changed(SFT, 200, 200, loss=2.8e6, grad_norm=900.0),
    "a spike in the last row": changed(SFT, 400, loss=40.0),
    "a short burst at the end": changed(history(every=1), 397, loss=40.0),
    "harder data at the end": changed(SFT, 390, loss=4.0),
    "an excursion that healed": changed(SFT, 200, 250, loss=8.0),
    "a sparse reward": [row | {"reward": row["step"] / 500} for row in SPARSE],
    "a slow start in RL": changed(RL, 0, 150, **SILENT, **CUT)[:15]
    + rl_history(**CUT | {"completions/clipped_ratio": 0.2})[15:],
    "signal that sets in over a faint KL term": changed(
        rl_history(grad_norm=4.0), 0, 200, **SILENT | {"grad_norm": 1e-3}
    ),
    "a smoke run in RL": rl_history(4, 1, **SILENT),
    "some truncation": rl_history(**CUT | {"completions/clipped_ratio": 0.8}),
    "guarded": OURS,
    "guarded, the placeholder loss": changed(OURS, 0, 20, loss=0.0, grad_norm=0.0, frac_non_finite_loss=1.0),
    "guarded, an overflow": changed(OURS, 400, grad_norm=INF, frac_non_finite_grad=0.1, frac_non_finite_loss=0.1),
}


@pytest.mark.parametrize("name", FAULTY)
def test_fault_is_found(name):
    rows, code, step = FAULTY[name]
    assert alarms(write_log(rows)) == [(code, step)]


def test_a_collapsed_policy_is_dated_by_its_gradients():
    rows = changed(changed(RL, 200, 260, grad_norm=500.0), 250, reward=0.05)
    assert alarms(write_log(rows)) == [("diverged", 230), ("policy_collapsed", 400)]


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_log_is_quiet(name):
    assert alarms(write_log(HEALTHY[name])) == []


def test_what_did_no_harm_is_still_noted():
    findings = report(write_log(changed(changed(SFT, 50, 50, grad_norm=INF), 200, 250, loss=8.0)))["findings"]
    messages = {each["code"]: each["message"] for each in findings}
    assert "routine" in messages["step_skipped"]
    assert "recovered" in messages["diverged"]


def test_an_exploding_kl_term_counts_without_reward_signal_too():
    assert ("diverged", 230) in alarms(write_log(changed(RL, 200, **SILENT | {"grad_norm": 500.0})))


def test_truncation_names_the_limit():
    assert "max_completion_length=256" in report(write_log(rl_history(**CUT)))["findings"][0]["message"]


@pytest.mark.skipif(not RUNS.is_dir(), reason="no public logs: set ROBUST_TRAINER_TEST_DATA, see docs/contributing.md")
def test_public_logs():
    with (RUNS / "SOURCES.tsv").open(encoding="utf-8") as file:
        for source in csv.DictReader(file, delimiter="\t"):
            codes = [code for code, _ in alarms(RUNS / source["file"])]
            outcome = report(RUNS / source["file"])["outcome"]
            assert outcome != {"healthy": "did not learn"}.get(source["class"], "learned"), source["file"]
            if source["class"] == "healthy":
                assert not codes, source["file"]
            elif "lr_hot" in source["file"] or "diverges" in source["label"]:
                assert "diverged" in codes, source["file"]
            elif "lr_zero" in source["file"]:
                assert codes == ["weights_unchanged"]
