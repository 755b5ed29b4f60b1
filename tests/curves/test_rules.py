"""The rules over a whole log, each with the nearest healthy run, as `report` applies them to a stock run's file."""

import math
import random
import re

import pytest

from robust_trainer.curves.metrics import direction
from tests.report.folders import call, report, write_log

pytestmark = pytest.mark.stackless


def log(steps=400, every=10, noise=0.02, seed=0, **curves):
    """A row every few steps. A curve is a number, or a function of the share of the run that is done."""
    rng = random.Random(seed)

    def value(curve, done):
        level = curve(done) if callable(curve) else curve
        return level and level * rng.gauss(1, noise)

    return [
        {"step": step, **{key.replace("__", "/"): value(curve, step / steps) for key, curve in curves.items()}}
        for step in range(every, steps + 1, every)
    ]


def line(start, end):
    return lambda done: start + (end - start) * done


def falling(done):
    return 1 + math.exp(-6 * done)


def evaluated(losses, rows=None, **metrics):
    rows = rows or log(loss=falling)
    every = rows[-1]["step"] // len(losses)
    columns = {"eval_loss": losses} | metrics
    evaluations = [
        {"step": every * (at + 1)} | {key: each[at] for key, each in columns.items()} for at in range(len(losses))
    ]
    return sorted(rows + evaluations, key=lambda row: row["step"])


def rl(**curves):
    usual = {"loss": 0.0, "grad_norm": 0.5, "reward": 0.4, "reward_std": 0.3, "frac_reward_zero_std": 0.3}
    return log(**usual | curves)


def dpo(**curves):
    usual = {"loss": line(0.69, 0.45), "logps__chosen": line(-280, -400), "rewards__chosen": line(0, -1.2)}
    return log(**usual | {"rewards__margins": line(0, 1.1)} | curves)


def said(rows, severity="warning", **state):
    findings = report(write_log(rows, **state))["findings"]
    return {each["code"]: each for each in findings if each["severity"] == severity and each["code"] != "spike"}


RISEN = [1.3, 1.1, 1.2, 1.4, 1.7]
FAULTY = {
    "diverged": [log(20, 1, loss=lambda done: 1.6 if done < 0.1 else 10.4)],
    "overfitting": [evaluated(RISEN), evaluated(RISEN, eval_accuracy=[0.6, 0.7, 0.69, 0.68, 0.66])],
    "not_learning": [
        log(loss=lambda done: falling(done) + 0.7 * (done > 0.5)),
        log(loss=lambda done: falling(done) + done**3),
        log(loss=2.0, grad_norm=lambda done: float(done < 0.5)),
        rl(grad_norm=0.0),
    ],
    "loss_misscaled": [
        evaluated([falling(at / 5) for at in range(1, 6)], log(loss=lambda done, by=by: by * falling(done)))
        for by in (2, 8)
    ],
    "reward_function_dead": [
        rl(rewards__correct__mean=0.0, rewards__length__mean=line(0.1, 0.9), reward=line(0.1, 0.9)),
        rl(rewards__judge__mean=None, rewards__other__mean=0.4),
        rl(rewards__judge=lambda done: 0.4 * (done < 0.9), rewards__other=0.4),
    ],
    "policy_collapsed": [
        rl(entropy=lambda done: 1.2 * math.exp(-9 * done)),
        rl(completions__mean_length=lambda done: 4 + 300 * math.exp(-9 * done)),
        rl(rewards__task__mean=line(0.5, 0.02), rewards__brevity__mean=line(0.1, 1), reward=line(0.6, 1.02)),
        rl(reward=lambda done: 0.2 + done if done < 0.6 else 0.05),
        dpo(logps__chosen=line(-80, -900), rewards__chosen=line(0, -82)),
        dpo(loss=lambda done: 0.69 * math.exp(-20 * done), rewards__margins=line(0, 15)),
    ],
    "rollout_mismatch": [
        rl(sampling__sampling_logp_difference__mean=line(0.01, 0.4)),
        rl(sampling__sampling_logp_difference__mean=0.02, sampling__importance_sampling_ratio__mean=0.002),
    ],
    "no_reward_signal": [rl(frac_reward_zero_std=0.96, reward=0.01, noise=0.005, every=every) for every in (1, 100)],
    "completions_truncated": [rl(completions__clipped_ratio=lambda done: 0.98 if done < 0.6 else 0.84, noise=0.002)],
}
HEALTHY = {
    "the evaluation loss wobbles": evaluated([1.3, 1.1, 1.15, 1.08, 1.16]),
    "one evaluation is off": evaluated([1.3, 1.2, 1.1, 1.1, 1.5]),
    "accuracy still rises": evaluated(RISEN, eval_accuracy=[0.6, 0.7, 0.72, 0.73, 0.75]),
    "the error rate still falls": evaluated(RISEN, eval_wer=[40, 30, 28, 27, 26]),
    "a flat loss": log(loss=1.5, grad_norm=1.0),
    "a bump that heals": log(loss=lambda done: falling(done) + 0.7 * (0.4 < done < 0.6)),
    "a loss that wobbles near 0": log(loss=lambda done: 2 * math.exp(-20 * done) + 0.01 + 0.03 * (done > 0.8)),
    "a norm that is not computed": log(loss=falling, grad_norm=0.0),
    "augmentation": evaluated([falling(at / 5) for at in range(1, 6)], log(loss=lambda done: 2.5 * falling(done))),
    "a reward that was learnt": rl(rewards__correct__mean=lambda done: min(2 * done, 1), rewards__b__mean=0.3),
    "a penalty that was learnt": rl(rewards__rule__mean=lambda done: min(2 * done - 1, 0), rewards__b__mean=0.3),
    "a reward that sets in late": rl(rewards__correct__mean=lambda done: 0.1 * (done > 0.9), rewards__b__mean=0.3),
    "rewards of both signs": rl(rewards__rank__mean=0.0, rewards__rank__std=1.0),
    "a penalty that never applies": rl(rewards__repetition_penalty__mean=0.0, rewards__b__mean=0.3),
    "an unused format": rl(rewards__strict_format__mean=0.0, rewards__correct__mean=line(0.1, 0.6)),
    "too few rollouts": rl(steps=19, every=1, rewards__correct__mean=0.0, rewards__b__mean=0.3),
    "surer and better": rl(entropy=lambda done: 1.2 * math.exp(-9 * done), reward=line(0.2, 0.9)),
    "briefer": rl(completions__mean_length=line(300, 120)),
    "a length reward gives way": rl(rewards__length__mean=line(0.5, 0.1), rewards__task__mean=line(0.1, 0.8)),
    "DPO's usual fall": dpo(),
    "SimPO": dpo(logps__chosen=line(-0.3, -1.6), rewards__chosen=line(-3, -16), noise=0.001),
    "vLLM's usual gap": rl(
        sampling__sampling_logp_difference__mean=0.02, sampling__importance_sampling_ratio__mean=0.9
    ),
    "a sparse reward that improves": rl(frac_reward_zero_std=0.9, reward=line(0.01, 0.1)),
    "truncation that ends": rl(completions__clipped_ratio=lambda done: 0.98 if done < 0.6 else 0.1, noise=0.002),
}


@pytest.mark.parametrize(("code", "at"), [(code, at) for code, logs in FAULTY.items() for at in range(len(logs))])
def test_each_fault_is_found(code, at):
    assert code in said(FAULTY[code][at])


@pytest.mark.parametrize("title", HEALTHY)
def test_each_healthy_twin_is_quiet(title):
    assert said(HEALTHY[title]) == {}


@pytest.mark.parametrize("seed", range(20))
def test_noise_alone_is_no_fault(seed):
    rng = random.Random(seed)
    steps, every = rng.choice([(12, 1), (40, 1), (300, 1), (100, 10), (2000, 10)])
    noisy = log(steps, every, loss=lambda _: rng.lognormvariate(0, 0.5))
    sparse = lambda _: sum(rng.random() < 0.2 for _ in range(4)) / 4  # noqa: E731
    assert "not_learning" not in said(noisy)
    assert said(rl(steps=steps, every=every, rewards__task__mean=sparse, reward=sparse)) == {}


def test_overfitting_is_a_note_where_the_best_checkpoint_is_kept():
    kept = {"best_metric": 1.1, "best_model_checkpoint": "out/checkpoint-160"}
    assert said(evaluated(RISEN))["overfitting"]["details"]["best_step"] == 160
    assert said(evaluated(RISEN), **kept) == {} and "overfitting" in said(evaluated(RISEN), "info", **kept)


def test_the_worst_checkpoint_of_a_stock_run_is_its_best():
    rows = evaluated([1.3, 1.2, 1.1], eval_wer=[0.9, 0.5, 0.2])
    assert "greater_is_better=False" in said(rows, best_metric=0.9)["best_model_wrong"]["message"]
    assert said(rows, best_metric=0.2) == {}


def test_a_row_weighs_as_much_as_its_steps():
    def rows(early, late):
        dense = rl(steps=20, every=1, noise=0, frac_reward_zero_std=early)
        return dense + rl(steps=1000, every=250, noise=0, frac_reward_zero_std=late)

    assert said(rows(0.1, 0.9))["no_reward_signal"]["details"]["wasted_share"] == pytest.approx(0.884)
    assert said(rows(0.9, 0.1)) == {} and report(write_log(rows(0.9, 0.1)))["wasted_share"] == pytest.approx(0.116)


@pytest.mark.parametrize(
    ("way", "names"),
    [
        (-1, "wer eval_cer eval_dev_rmse perplexity eval_top_1_error word_error_rate eval_accuracy_loss MAE"),
        (
            1,
            "f1 eval_macro_f1 rougeL eval_rouge_1 eval_top1_accuracy exact_match eval_loss_accuracy rewards/accuracies",
        ),
        (0, "score neg_mse eval_1-wer eval_power eval_error_reduction overall"),
    ],
)
def test_what_a_name_says(way, names):
    assert {name: direction(name) for name in names.split()} == dict.fromkeys(names.split(), way)


def test_the_headline_tells_learning_from_the_lack_of_a_fault():
    best = {"best_metric": 0.8, "best_model_checkpoint": "out/checkpoint-300"}
    learned = write_log(evaluated([1.3, 1.2, 1.1, 1.1], eval_f1=[0.5, 0.7, 0.8, 0.79]), **best)
    text, result = call(learned)[1], report(learned)
    assert text.startswith("Learned: up to checkpoint-300, the best one, eval_f1 went from 0.5 to 0.8.\nHEALTHY: no")
    assert (result["learned"], result["outcome"], result["shipped_step"]) == (True, "learned", 300)
    assert (
        "eval_f1 0.5 -> 0.8 in the best checkpoint, 0.79 at the end" in text
        and "best checkpoint: out/checkpoint-300, at 0.8" in text
    )
    assert [each["metric"] for each in result["achieved"]] == ["eval_f1", "eval_loss", "loss"]

    flat = write_log(rl(rewards__a__mean=0.1, rewards__b__mean=0.3))
    assert call(flat)[1].startswith("Cannot tell: the reward") and not report(flat)["learned"]
    assert re.search(r"rewards/a/mean 0\.\d+ -> 0\.\d+\n  rewards/b/mean", call(flat)[1])


def test_the_page_plots_each_metric_and_reward_function_and_shows_names_as_text(tmp_path):
    rows = [row | {"rewards/<b>$x^$/mean": 0.2} for row in rl(rewards__right__mean=0.1)]
    for history, titles in (
        (rows, ["Reward function right", "Reward function &lt;b&gt;$x^$"]),
        (evaluated([1.3, 1.2], eval_f1=[0.5, 0.7], eval_runtime=[1, 1]), ["Evaluation: f1"]),
    ):
        assert call(write_log(history), "--html", "page.html")[0] == 0
        captions = re.findall("<figcaption>((?:Reward function|Evaluation).*?)<", (tmp_path / "page.html").read_text())
        assert sorted(captions) == sorted(titles)
