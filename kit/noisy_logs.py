"""Simulated runs that are healthy but noisy, and their faulty twins.

Each run draws its own settings and its own amount of noise. A step's values are computed from its rows, as a trainer
computes them, so small batches give what they give in practice: skewed, sparse and heavy-tailed curves. Batches also
drift together for a while, as they do when the data is sorted, comes in shards, or is sampled by a curriculum.

A twin has the settings of the healthy run of its seed, and a fault that sets in between 25% and 60% of its steps.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from robust_trainer.curves.rollouts import Rollout

KINDS = ("SFT", "classification", "DPO", "GRPO")
ROWS = (1, 2, 4, 8, 16, 32)

# For each fault, the kind of run that has it and the codes that name it.
FAULTS = {
    "the loss explodes": ("SFT", {"diverged", "not_learning"}),
    "the loss nearly doubles": ("SFT", {"diverged", "not_learning"}),
    "the gradients explode": ("SFT", {"diverged"}),
    "the gradients vanish": ("SFT", {"not_learning"}),
    "the evaluation loss climbs": ("SFT", {"overfitting"}),
    "the loss is 4 times too large": ("SFT", {"loss_misscaled"}),
    "the classifier falls to chance": ("classification", {"diverged", "not_learning"}),
    "the chosen answers are unlearnt": ("DPO", {"policy_collapsed"}),
    "the preferences saturate": ("DPO", {"policy_collapsed"}),
    "the reward collapses": ("GRPO", {"policy_collapsed", "reward_function_dead", "no_reward_signal"}),
    "the completions shrink to nothing": ("GRPO", {"policy_collapsed"}),
    "the reward function dies": ("GRPO", {"policy_collapsed", "reward_function_dead", "no_reward_signal"}),
    "all rewards are equal": ("GRPO", {"no_reward_signal"}),
    "all completions are cut off": ("GRPO", {"completions_truncated"}),
    "the sampler is stale": ("GRPO", {"rollout_mismatch"}),
}

# Below these shares of groups with signal, a warning that the compute is wasted is true, and no false alarm.
LEAST_MEAN_SIGNAL = 0.25
LEAST_SIGNAL = 0.12


@dataclass
class SimulatedRun:
    """What a guard would see of a run.

    Attributes:
        metrics: Each metric's value at each step; NaN at a step that does not report it.
        evaluations: The metrics of each evaluation, by its step.
        rollouts: The counts of each generation, by the step that made it.
    """

    kind: str
    steps: int
    rows: int
    logging_steps: int
    metrics: dict[str, np.ndarray] = field(default_factory=dict)
    evaluations: dict[int, dict[str, float]] = field(default_factory=dict)
    rollouts: dict[int, Rollout] = field(default_factory=dict)

    def log_history(self):
        """The log as upstream writes it: the mean of each window, but the gradient norm of its last step."""
        windows = self.steps // self.logging_steps
        history = [{"step": (index + 1) * self.logging_steps} for index in range(windows)]
        for key, values in self.metrics.items():
            table = values[: windows * self.logging_steps].reshape(windows, self.logging_steps)
            if key == "grad_norm":
                table = table[:, -1:]
            counts = np.isfinite(table).sum(1).tolist()
            for entry, total, count in zip(history, np.nansum(table, 1).tolist(), counts, strict=True):
                if count:
                    entry[key] = round(total / count, 4) if key == "loss" else total / count
        history += [{"step": step} | metrics for step, metrics in self.evaluations.items()]
        return sorted(history, key=lambda entry: entry["step"])


def healthy_run(seed):
    return Simulation(seed, KINDS[seed % len(KINDS)], fault=None).run()


def faulty_run(seed, fault):
    return Simulation(seed, FAULTS[fault][0], fault).run()


class Simulation:
    """Draws one run."""

    def __init__(self, seed, kind, fault):
        self.rng = np.random.default_rng(seed)
        self.kind = kind
        self.fault = fault
        self.steps = round(self.log_uniform(30, 2000))
        self.rows = self.pick(ROWS)
        self.shape = (self.steps, self.rows)
        self.done = np.arange(self.steps) / self.steps
        onset = self.rng.uniform(0.25, 0.6)
        self.damage = np.clip((self.done - onset) / self.log_uniform(0.005, 0.15), 0, 1)
        intervals = [each for each in (1, 1, 1, 2, 5, 10, 10, 20, 50, 100) if each <= self.steps / 3]
        self.result = SimulatedRun(kind=kind, steps=self.steps, rows=self.rows, logging_steps=self.pick(intervals))

    def run(self):
        {"SFT": self.sft, "classification": self.classification, "DPO": self.dpo, "GRPO": self.grpo}[self.kind]()
        return self.result

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def log_uniform(self, low, high):
        return math.exp(self.rng.uniform(math.log(low), math.log(high)))

    def scatter(self, sigma, shape):
        """Log-normal factors whose mean is 1."""
        return self.rng.lognormal(-(sigma**2) / 2, sigma, shape)

    def harm(self, fault):
        """How far this fault has set in at each step, from 0 to 1."""
        return self.damage * (self.fault == fault)

    def progress(self):
        """How much has been learnt at each step, from 0 to 1: at once, steadily, or after a plateau."""
        plateau = self.pick((0, 0, 0, 0.1, 0.3))
        return 1 - np.exp(-np.maximum(self.done - plateau, 0) * self.log_uniform(1.5, 40))

    def drift(self, most, count=None):
        """Noise that neighbouring steps share, with a deviation of up to `most`. A third of the runs have none."""
        deviation = self.pick((0, 1, 1)) * self.rng.uniform(0, most)
        memory = self.rng.uniform(0.3, 0.95)
        values = self.rng.normal(0, deviation, count or self.steps)
        for index in range(1, len(values)):
            values[index] = memory * values[index - 1] + math.sqrt(1 - memory**2) * values[index]
        return values

    def norms(self, sizes):
        """The norm of a batch's gradient, from the sizes of its rows' gradients. It has rare large outliers."""
        sizes = sizes * self.scatter(self.rng.uniform(0.2, 0.8), sizes.shape)
        outliers = 1 + (self.rng.random(sizes.shape) < 0.01) * 5 * self.rng.pareto(1.5, sizes.shape)
        growth = self.log_uniform(0.3, 3) ** self.done
        return self.log_uniform(0.3, 20) * growth * np.sqrt(((sizes * outliers) ** 2).sum(1)) / self.rows

    def evaluate(self, level, most_wobble):
        """The held-out rows are fixed, so only the model's own wobble shows around the true `level`."""
        count = min(self.pick((0, 3, 4, 5, 10, 20, 50)), self.steps // 2)
        if self.fault in ("the evaluation loss climbs", "the loss is 4 times too large"):
            count = max(count, 5)
        if not count:
            return
        steps = range(self.steps // count, self.steps + 1, self.steps // count)
        wobble = self.log_uniform(0.002, most_wobble)
        factors = np.exp(wobble * self.rng.standard_t(6, len(steps)) + self.drift(wobble, len(steps)))
        for step, factor in zip(steps, factors * self.rng.uniform(0.85, 1.3), strict=True):
            self.result.evaluations[step] = {"eval_loss": float(level[step - 1] * factor)}

    def sft(self):
        """Rows differ in length and difficulty, some come from a much easier source, and a few are garbage."""
        rng = self.rng
        floor = self.log_uniform(0.1, 2.5)
        level = floor * (1 + self.pick((0, 0.1, 0.5, 1, 4)) * (1 - self.progress()))
        lengths = np.ceil(self.log_uniform(4, 500) * self.scatter(rng.uniform(0.2, 1.1), self.shape))
        rows = self.scatter(rng.uniform(0.15, 0.8), self.shape) * rng.gamma(lengths / 2, 2 / lengths)
        easy_share = self.pick((0, 0, 0.2, 0.5))
        rows *= np.where(rng.random(self.shape) < easy_share, 0.2, 1) / (1 - 0.8 * easy_share)
        rows *= np.where(rng.random(self.shape) < self.pick((0, 0.01, 0.03)), 5, 1)
        epoch = np.floor(self.done * self.pick((1, 1, 2, 3, 5)))
        trained = level * rng.uniform(0.75, 1) ** epoch * np.exp(self.drift(0.12))
        if rng.random() < 0.15:  # group_by_length sorts each 50 batches, and short rows have the higher loss
            trained *= 1 + rng.uniform(0.1, 0.5) * (np.arange(self.steps) % 50 / 50 - 0.5)
        trained += self.harm("the loss explodes") * (6 * level[0])
        trained *= 1.9 ** self.harm("the loss nearly doubles")
        loss = trained * (rows * lengths).sum(1) / lengths.sum(1)
        norm = self.norms(np.sqrt(rows * lengths / lengths.mean(1, keepdims=True) ** 2 * lengths.mean()))
        norm *= 50 ** self.harm("the gradients explode") * 10 ** self.harm("the loss explodes")
        norm *= self.harm("the gradients vanish") == 0
        if self.fault == "the gradients vanish":
            loss *= np.where(self.damage > 0, trained[self.damage == 0][-1] / trained, 1)
        if self.fault == "the loss is 4 times too large":
            loss *= 4
        self.result.metrics = {"loss": loss, "grad_norm": norm}
        climb = np.cumsum(self.harm("the evaluation loss climbs")) / self.damage.sum()
        self.evaluate(level * (1 + rng.uniform(0.3, 1.5) * climb), most_wobble=0.04)

    def classification(self):
        """A row's loss follows from its margin. Once most rows are sure, the few wrong ones make the whole loss."""
        rng = self.rng
        classes = self.pick((2, 2, 3, 10, 100))
        learnt = self.progress() * (1 - self.harm("the classifier falls to chance"))
        margin = rng.uniform(1, 7)
        spread = rng.uniform(0.3, 1) * math.sqrt(2 * margin)
        mislabelled = self.pick((0, 0.01, 0.03))
        mean = (margin + math.log(classes - 1)) * learnt - math.log(classes - 1)

        def margins(noise, is_wrong):
            right = mean[:, None] + (0.1 + spread * learnt)[:, None] * noise
            return np.where(is_wrong, -right - 2 * math.log(classes - 1) * (1 - learnt[:, None]), right)

        noise = rng.normal(size=self.shape) + self.drift(0.2)[:, None]
        rows = np.logaddexp(0, -margins(noise, rng.random(self.shape) < mislabelled))
        self.result.metrics = {"loss": rows.mean(1), "grad_norm": self.norms(-np.expm1(-rows))}
        held_out = np.logaddexp(0, -margins(rng.normal(size=(1, 200)), rng.random((1, 200)) < mislabelled))
        self.evaluate(np.minimum.accumulate(held_out.mean(1)), most_wobble=0.08)

    def dpo(self):
        """The margins start at 0 and spread out. The chosen answers may lose up to 60% in log-probability."""
        rng = self.rng
        learnt = self.progress()[:, None]
        margin = self.log_uniform(0.2, 4)
        spread = rng.uniform(0.6, 1) * math.sqrt(2 * margin)
        mean = margin * learnt + 20 * (self.fault == "the preferences saturate") * np.minimum(self.done * 4, 1)[:, None]
        margins = mean + spread * learnt * (rng.normal(size=self.shape) + self.drift(0.2)[:, None])
        rows = np.logaddexp(0, -margins)
        reference = -self.log_uniform(20, 500) * self.scatter(rng.uniform(0.3, 1), self.shape)
        reference *= np.exp(self.drift(0.12))[:, None]
        fall = rng.uniform(-0.1, 0.6) * learnt + 5 * self.harm("the chosen answers are unlearnt")[:, None]
        change = reference * fall * self.scatter(0.4, self.shape)
        self.result.metrics = {
            "loss": rows.mean(1),
            "grad_norm": self.norms(-np.expm1(-rows)),
            "logps/chosen": (reference + change).mean(1),
            "rewards/chosen": 0.1 * change.mean(1),
            "rewards/margins": margins.mean(1),
            "rewards/accuracies": (margins > 0).mean(1),
        }
        held_out = np.logaddexp(0, -(mean + spread * learnt * rng.normal(size=(1, 200))))
        self.evaluate(np.minimum.accumulate(held_out.mean(1)), most_wobble=0.04)

    def grpo(self):
        """Completions share their prompt's difficulty. A generation may serve several steps, and is logged once."""
        rng = self.rng
        size = self.pick([each for each in (2, 4, 4, 8, 8, 16) if each <= max(self.rows, 4)])
        groups = max(self.rows // size, 1)
        interval = max(size // self.rows, 1) * self.pick((1, 1, 1, 2, 4))
        starts = np.arange(0, self.steps, interval)
        shape = (len(starts), groups, size)

        def at_starts(values):
            return values[starts, None, None]

        rewards = self.rewards(at_starts, shape)
        total = sum(rewards.values())
        has_signal = np.ptp(total, axis=2) > 0
        length = self.log_uniform(20, 800) * self.log_uniform(0.4, 2) ** self.progress() * np.exp(self.drift(0.15))
        limit = math.ceil(length.max() * self.log_uniform(1, 6))
        length *= 0.02 ** self.harm("the completions shrink to nothing")
        length *= 200 ** self.harm("all completions are cut off")
        lengths = at_starts(length) * self.scatter(rng.uniform(0.2, 0.8), (*shape[:2], 1)) * self.scatter(0.4, shape)
        entropy = self.log_uniform(0.1, 2) * rng.uniform(0.25, 1.1) ** self.progress()
        completions = {f"rewards/{name}/mean": each for name, each in rewards.items()} | {
            "reward": total,
            "reward_std": total.std(2, ddof=1),
            "frac_reward_zero_std": ~has_signal,
            "completions/mean_length": np.ceil(np.minimum(lengths, limit)),
            "completions/clipped_ratio": lengths >= limit,
            "entropy": at_starts(entropy) * self.scatter(rng.uniform(0.2, 0.7), (*shape[:2], 1)),
        }
        if rng.random() < 0.3 or self.fault == "the sampler is stale":
            gap = self.log_uniform(0.003, 0.03) + 0.2 * self.harm("the sampler is stale")
            completions["sampling/sampling_logp_difference/mean"] = at_starts(gap) * self.scatter(0.5, shape)
            completions["sampling/importance_sampling_ratio/mean"] = self.scatter(rng.uniform(0.02, 1.5), shape)
        for key, values in completions.items():
            self.result.metrics[key] = np.full(self.steps, np.nan)
            self.result.metrics[key][starts] = values.reshape(len(starts), -1).mean(1)

        signal = np.repeat(has_signal.mean(1), interval)[: self.steps]
        kl_term = self.pick((0, 1e-3)) * self.scatter(1, self.steps)
        self.result.metrics["loss"] = rng.normal(0, 0.05, self.steps) * signal
        self.result.metrics["grad_norm"] = self.norms(np.ones(self.shape)) * np.sqrt(signal) + kl_term
        for index, start in enumerate(starts.tolist()):
            self.result.rollouts[start + 1] = Rollout(
                groups=groups,
                groups_with_signal=int(has_signal[index].sum()),
                completions=groups * size,
                truncated=int((lengths[index] >= limit).sum()),
            )

    def rewards(self, at_starts, shape):
        """Each function's reward for each completion. The task's is mostly 0 or 1, and may be sparse or flat."""
        rng = self.rng
        style = self.pick(("binary", "binary", "binary", "graded", "signed"))
        odds, spread = self.task(shape[2])
        odds = odds + self.drift(0.3) - 4 * self.harm("the reward collapses")
        odds = at_starts(odds) + rng.normal(0, spread, (*shape[:2], 1)) + rng.logistic(size=shape)
        task = {"binary": 1.0 * (odds > 0), "graded": 1 / (1 + np.exp(-odds)), "signed": odds}[style]
        rewards = {"task": task * at_starts(self.harm("the reward function dies") == 0)}
        if rng.random() < 0.4:
            well_formed = 1 - rng.uniform(0.05, 0.8) * (1 - 0.95 * self.progress())
            rewards["format"] = 0.5 * (rng.random(shape) < at_starts(well_formed))
        is_flat = at_starts(self.harm("all rewards are equal") > 0)
        return {name: np.where(is_flat, 0.5, each) for name, each in rewards.items()}

    def task(self, size):
        """The log-odds of a success at each step, and their deviation among prompts, for a task that can be learnt."""
        while True:
            odds = self.rng.uniform(-3.2, 1) + self.pick((0, 0, 0.5, 1, 2, 3)) * self.progress()
            spread = self.rng.uniform(0, 2)
            chance = 1 / (1 + np.exp(-odds[:: self.steps // 20, None] - spread * self.rng.normal(size=400)))
            signal = (1 - chance**size - (1 - chance) ** size).mean(1)
            if signal.mean() >= LEAST_MEAN_SIGNAL and signal.min() >= LEAST_SIGNAL:
                return odds, spread
