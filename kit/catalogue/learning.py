"""Faults in the data of other trainers, in the choice of the best model, and in one reward among several."""

import kit
from kit import heads

from .cases import Fault
from .data import HELD_OUT, TRAIN
from .tasks import equal, language, policy, reward, table


def preferring(edit):
    def run(subject):
        data = heads.edited(heads.pairs(64), range(0, 64, 2), **edit)
        init = {"ref_model": kit.causal_lm()}
        return subject.train("DPOTrainer", data=data, init=init, max_length=16, max_steps=16, learning_rate=1e-4)

    return run


def classifying(label):
    def run(subject):
        data = heads.labelled([label(row) for row in range(128)])
        return subject.train(model=heads.bert(), data=data, max_steps=16, learning_rate=1e-4)

    return run


def choosing(greater_is_better):
    def run(subject):
        def word_error_rate(output):
            return {"wer": float((output.predictions[:, :-1].argmax(-1) != output.label_ids[:, 1:]).mean())}

        init = {"eval_dataset": table(HELD_OUT), "compute_metrics": word_error_rate}
        every = {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps", "save_steps": 4}
        best = {"load_best_model_at_end": True, "metric_for_best_model": "wer", "greater_is_better": greater_is_better}
        return subject.train(**language(data=table(TRAIN), init=init, max_steps=16, **every | best))

    return run


def rewarded(correctness):
    def correct(completions, **_):
        return [correctness(text) for text in completions]

    return lambda subject: subject.train(**policy(reward=[reward, correct], max_steps=40))


sound_pairs = preferring({})
FAULTS = [
    Fault(
        "DPO: half the prompts fill max_length",
        preferring({"prompt": lambda row: " ".join([row["prompt"]] * 5)}),
        sound_pairs,
        r"max_length|truncat|drop",
        equal,
    ),
    Fault(
        "DPO: half the pairs are identical",
        preferring({"rejected": lambda row: row["chosen"]}),
        sound_pairs,
        r"identical|same|equal",
        equal,
    ),
    Fault("Every row has one class", classifying(lambda _: 1), classifying(lambda row: row % 2), r"class|label", equal),
    Fault(
        "The highest error rate is taken for the best", choosing(None), choosing(False), r"\bwer\b|greater_is", equal
    ),
    Fault(
        "GRPO: one of two rewards is always 0",
        rewarded(lambda _: 0.0),
        rewarded(lambda text: len(text) % 2 / 10),
        r"correct|reward",
        equal,
    ),
]
