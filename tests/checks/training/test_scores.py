"""The scores before and after training: each failure beside the nearest run that works."""

import random

import pytest
import torch
import transformers
from datasets import Dataset

import kit
from kit import heads, pretrained
from kit.faults import trained
from robust_trainer.curves.log import log_of
from robust_trainer.curves.verdict import judge
from robust_trainer.scores import language, prose
from robust_trainer.scores.paired import Estimate, estimate

QUICK = {"per_device_train_batch_size": 16, "logging_steps": 10, "max_steps": 40}


def sortable(rows, label=lambda kind, _: kind, seed=0):
    """The first token tells two kinds of row apart."""
    rng = random.Random(seed)
    kinds = [rng.randrange(2) for _ in range(rows)]
    ids = [[4 + kind, *rng.choices(range(6, 60), k=3)] for kind in kinds]
    return Dataset.from_dict({"input_ids": ids, "labels": [label(kind, rng) for kind in kinds]})


def coin(_, rng):
    return rng.randrange(2)


def classifier(
    label=lambda kind, _: kind, held_out=None, head="SequenceClassification", config=None, init=None, **args
):
    model = heads.bert(head, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **config or {})
    init = {"eval_dataset": sortable(128, held_out or label, seed=1)} | (init or {})
    return trained(model=model, data=args.pop("data", None) or sortable(640, label), init=init, **QUICK | args)


def said(trainer):
    """The outcome, and the likely cause of each `not_learning` that the scores have drawn."""
    (scores,) = kit.incidents(trainer, "scores")
    failures = [each for each in kit.incidents(trainer, "not_learning") if each.details["cause"] == "scores"]
    return scores.details["outcome"], [each.details["likely"] for each in failures]


LEARNED, UNCLEAR = ("learned", []), ("cannot tell", [])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, LEARNED),
        ({"learning_rate": 1.0}, ("did not learn", ["rate too high"])),
        ({"learning_rate": 1e-6}, ("did not learn", ["rate too low"])),
        ({"optim": "sgd", "learning_rate": 1e-3}, ("did not learn", ["rate too low"])),
        ({"warmup_steps": 100_000}, ("did not learn", ["warm-up"])),
        ({"warmup_steps": 10}, LEARNED),
        ({"label": lambda *_: 0, "held_out": lambda kind, _: kind}, ("did not learn", ["nothing_to_learn"])),
        ({"label": coin}, ("did not learn", ["labels"])),
        ({"held_out": lambda kind, _: 1 - kind}, ("did not learn", ["renumbered"])),
        ({"label": coin, "max_steps": 12}, UNCLEAR),
    ],
)
def test_a_classifier_is_judged_against_its_labels(settings, expected):
    trainer = classifier(**settings)
    assert said(trainer) == expected and (expected[1] or kit.alarms(trainer) == [])


def test_learning_only_the_commonest_class_is_not_learning():
    trainer = classifier(lambda _, rng: int(rng.random() < 0.15))
    (failure,) = kit.incidents(trainer, "not_learning")
    (scores,) = kit.incidents(trainer, "scores")
    assert failure.details["result"] == "one class" and scores.details["after"] < 0.7 * scores.details["before"]


@pytest.mark.stackless
@pytest.mark.parametrize("is_sound", [True, False])
@pytest.mark.parametrize(
    ("head", "config", "shape"),
    [
        ("SequenceClassification", {"num_labels": 1}, lambda kind: 3.0 + kind),
        ("SequenceClassification", {"problem_type": "multi_label_classification"}, lambda kind: [float(kind), 0.0]),
        ("TokenClassification", {}, lambda kind: [kind, -100, 0, 0]),
    ],
)
def test_regressions_several_labels_and_token_labels(head, config, shape, is_sound):
    def label(kind, rng):
        if is_sound or head != "TokenClassification":
            return shape(kind if is_sound else rng.randrange(2))
        return [rng.randrange(2), -100, rng.randrange(2), rng.randrange(2)]

    outcome, _ = said(classifier(label, head=head, config=config, max_steps=80, lr_scheduler_type="constant"))
    assert outcome == ("learned" if is_sound else "did not learn")


@pytest.mark.parametrize("trained_classes", [2, 3])
def test_a_model_that_never_gives_a_common_class_is_not_called_learned(trained_classes):
    def rows(count, classes):
        rng = random.Random(count)
        return [
            {"input_ids": [4 + n % classes, *rng.choices(range(8, 60), k=3)], "labels": n % classes}
            for n in range(count)
        ]

    init = {"eval_dataset": rows(128, 3)}
    trainer = classifier(data=rows(1280, trained_classes), config={"num_labels": 3}, init=init, max_steps=80)
    assert (said(trainer) == LEARNED) == (trained_classes == 3)
    assert ("never gives a class" in kit.incidents(trainer, "scores")[0].message) == (trained_classes == 2)


def test_a_frozen_body_is_named():
    """Whether two tokens are the same cannot be read off a linear head."""

    def twins(rows):
        ids = [[4 + number % 2, 4 + number // 2 % 2] for number in range(rows)]
        return Dataset.from_dict({"input_ids": ids, "labels": [int(one == other) for one, other in ids]})

    model = heads.bert(hidden_size=64)
    model.bert.requires_grad_(False)
    trainer = trained(model=model, data=twins(640), init={"eval_dataset": twins(64)}, **QUICK, learning_rate=1e-4)
    assert said(trainer) == ("did not learn", ["frozen"])


def test_noise_that_is_fitted_does_not_carry_over():
    assert said(classifier(coin, data=sortable(32, coin), max_steps=100)) == ("did not learn", ["does not carry over"])


def test_memorised_training_rows_are_no_proof():
    trainer = classifier(data=sortable(32, coin), init={"eval_dataset": None}, max_steps=100)
    (scores,) = kit.incidents(trainer, "scores")
    assert said(trainer) == UNCLEAR and "memorised" in scores.message and not scores.details["held_out"]


def test_a_model_that_was_as_good_at_its_start_has_not_learned_it_now():
    model = classifier().model
    init = {"eval_dataset": sortable(128, seed=1)}
    trainer = trained(model=model, data=sortable(640), init=init, **QUICK, learning_rate=1e-12)
    assert said(trainer) == UNCLEAR and "no clear sign" in kit.incidents(trainer, "scores")[0].message


@pytest.mark.parametrize("evaluates", [False, True])
def test_a_collator_of_the_users_is_not_called_again(evaluates):
    calls = []

    def collate(rows):
        calls.append(len(rows))
        return transformers.default_data_collator(rows)

    trainer = classifier(init={"data_collator": collate}, eval_strategy="epoch" if evaluates else "no")
    assert said(trainer) == LEARNED and kit.incidents(trainer, "scores")[0].details["held_out"] == evaluates
    assert sum(calls) == 640 + 128 * evaluates


def test_the_best_model_is_the_one_that_is_scored():
    def ruin(state):
        if state.global_step == 60:
            torch.nn.init.zeros_(trainer.model.classifier.weight)

    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "save_strategy": "steps"}
    init = {"eval_dataset": sortable(64, seed=1)}
    settings = QUICK | best | {"max_steps": 60, "eval_steps": 30, "save_steps": 30, "lr_scheduler_type": "constant"}
    trainer = kit.make(model=heads.bert(), data=sortable(960), init=init, **settings)
    on_step = {"on_step_end": lambda self, args, state, control, **_: ruin(state)}
    trainer.add_callback(type("Ruin", (transformers.TrainerCallback,), on_step))
    trainer.train()
    assert trainer.state.best_global_step == 30 and said(trainer) == LEARNED
    assert kit.incidents(trainer, "scores")[0].details["after"] == pytest.approx(trainer.state.best_metric, rel=1e-3)


def counting(rows=640):
    ids = [pretrained.count(number * 7, 6) for number in range(rows)]
    return Dataset.from_dict({"input_ids": ids, "labels": ids})


@pytest.mark.parametrize(("rate", "expected"), [(1e-2, LEARNED), (1e-5, ("did not learn", ["rate too low"]))])
def test_a_language_model_is_judged_against_its_start(rate, expected):
    assert said(trained(data=counting(), learning_rate=rate, **QUICK)) == expected


def test_scoring_leaves_the_run_as_stock_has_it_and_survives_a_resume():
    def run(**more):
        model = kit.causal_lm(attention_dropout=0.2)
        return trained(
            model=model, data=counting(), save_strategy="steps", save_steps=10, **QUICK | {"max_steps": 20} | more
        )

    whole, stock, resumed = run(), run(stock=True, output_dir="stock"), run(resume="out/checkpoint-10")
    assert kit.same(kit.weights(whole), kit.weights(stock))
    assert kit.incidents(resumed, "scores")[0].details == kit.incidents(whole, "scores")[0].details


@pytest.mark.parametrize("belongs", [True, False])
def test_learning_the_format_alone_is_not_learning_the_task(belongs):
    rng = random.Random(0)
    asked = [rng.randrange(4) for _ in range(960)]
    answers = [kind if belongs else rng.randrange(4) for kind in asked]
    rows = {"prompt": [f"w9 w{10 + kind}" for kind in asked], "completion": [f" w{20 + kind} w30" for kind in answers]}
    trainer = trained("SFTTrainer", data=Dataset.from_dict(rows), **QUICK | {"max_steps": 60})
    assert said(trainer) == (LEARNED if belongs else ("did not learn", ["labels"]))


@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize("belongs", [True, False])
def test_the_format_alone_is_no_proof_where_the_start_is_not_known(belongs, resumes):
    """Under a collator of the user's, the start is that of the first batch, which is small or is gone."""
    rng = random.Random(0)

    def row():
        kind = rng.randrange(4)
        answer = [20 + (kind if belongs else rng.randrange(4)), 30, 31, 32, kit.EOS]
        return {"input_ids": [*rng.choices(range(40, 60), k=2), 10 + kind, *answer], "labels": [-100] * 3 + answer}

    settings = {"max_steps": 200, "per_device_train_batch_size": 8 if resumes else 3, "logging_steps": 10}
    settings |= {"data": [row() for _ in range(1600)], "save_strategy": "steps", "save_steps": 180}
    init = {"data_collator": lambda rows: transformers.default_data_collator(rows)}
    trainer = trained(init=init, **settings)
    if resumes:
        trainer = trained(init=init, resume="out/checkpoint-180", **settings)
    verdict = judge(trainer.incidents, log_of(trainer.state))
    assert verdict.outcome == ("learned" if belongs else "cannot tell")
    assert ("only the format" in verdict.figures) != belongs


@pytest.mark.parametrize("belongs", [True, False])
def test_learning_only_the_template_of_plain_texts_is_no_proof(belongs):
    rng = random.Random(0)

    def text():
        kind = rng.randrange(4)
        answer = kind if belongs else rng.randrange(4)
        return f"w8 w9 w{rng.randrange(40, 60)} w{10 + kind} w30 w31 w{20 + answer} w32"

    data = Dataset.from_dict({"text": [text() for _ in range(1920)]})
    trainer = trained("SFTTrainer", data=data, **QUICK | {"max_steps": 120})
    assert said(trainer) == (LEARNED if belongs else UNCLEAR)
    assert ("only the format" in kit.incidents(trainer, "scores")[0].message) != belongs


def test_texts_are_not_split_where_a_swapped_prompt_would_not_fit_the_model():
    rng = random.Random(0)

    def row(number):
        words = rng.choices(range(40, 60), k=23)
        cut = 2 if number % 2 else 18
        ids = [*words[:cut], 30, *words[cut:]]
        return {"input_ids": ids, "labels": ids}

    model = kit.causal_lm(max_position_embeddings=32)
    assert said(trained(model=model, data=[row(number) for number in range(640)], **QUICK)) == LEARNED


@pytest.mark.parametrize(("target", "cause"), [(lambda ids: ids, "copy"), (lambda _: [9, kit.EOS], "one answer")])
def test_rows_that_hold_no_task(target, cause):
    rows = [[*pretrained.count(number * 7, 2), kit.EOS] for number in range(320)]
    data = Dataset.from_dict({"input_ids": rows, "labels": [target(row) for row in rows]})
    assert said(trained(model=heads.t5(), data=data, **QUICK | {"max_steps": 24})) == ("did not learn", [cause])


def test_preferences_that_are_swapped_in_one_set():
    def marked(side, seed):
        return heads.edited(heads.pairs(60, seed), range(60), **{side: lambda row: " w5" + row[side]})

    trainer = heads.preferring(
        "DPOTrainer", marked("rejected", 0), init={"eval_dataset": marked("chosen", 1)}, max_steps=15
    )
    trainer.train()
    assert said(trainer) == ("did not learn", ["reversed"])


@pytest.mark.parametrize("kind", ["DPOTrainer", "RewardTrainer"])
@pytest.mark.parametrize(("rate", "expected"), [(1e-2, LEARNED), (1e-7, ("did not learn", ["rate too low"]))])
def test_preferences_are_judged_against_a_coin(kind, rate, expected):
    data = heads.edited(heads.pairs(120), range(120), chosen=lambda row: " w5" + row["chosen"])
    trainer = heads.preferring(kind, data, learning_rate=rate, max_steps=30, logging_steps=10)
    trainer.train()
    assert said(trainer) == expected


@pytest.mark.stackless
@pytest.mark.parametrize(("rate", "forgets"), [(3e-2, True), (1e-4, False)])
def test_forgetting_and_the_lower_rate_that_spares_the_model(monkeypatch, rate, forgets):
    """All that this model knows is to count up, so that stands in for the prose."""
    monkeypatch.setattr(prose, "PAGE", pretrained.words(pretrained.count(3, 20)))
    down = counting().map(lambda row: {name: ids[::-1] for name, ids in row.items()})
    trainer = trained(model=pretrained.counter(), data=down, learning_rate=rate, **QUICK | {"max_steps": 20})
    details = kit.incidents(trainer, "scores")[0].details
    assert bool(kit.incidents(trainer, "forgetting")) == forgets
    assert (details["prose_after"] > 2 * details["prose_before"]) == forgets


def test_a_trial_of_a_few_steps_is_not_scored():
    assert kit.incidents(trained(max_steps=9), "scores") == []


@pytest.mark.stackless
@pytest.mark.parametrize("rows", [4, 8, 64])
def test_chance_seldom_looks_like_a_gain(rows):
    rng = random.Random(rows)
    samples = ([rng.gauss(0, 1) for _ in range(rows)] for _ in range(2000))
    assert 1 <= sum(estimate(sample).low > 0 for sample in samples) <= 20


@pytest.mark.stackless
@pytest.mark.parametrize(
    ("low", "high", "result"), [(0.1, 0.3, "slight"), (-0.5, 0.9, "unclear"), (0.5, 0.9, "better")]
)
def test_a_gain_that_is_surely_small_is_told_from_one_that_is_unknown(low, high, result):
    assert language._against_start(Estimate(mean=(low + high) / 2, low=low, high=high), start=8.0) == result


@pytest.mark.stackless
@pytest.mark.parametrize(("fall", "fewest", "most"), [(0.6, 850, 1000), (0.0, 0, 10)])
def test_a_few_rows_show_a_large_fall_and_seldom_invent_one(fall, fewest, most):
    """A chat model on GSM8K starts near 1.85, and its rows' falls have a deviation of 0.4."""
    rng = random.Random(0)
    gains = (estimate([rng.gauss(fall, 0.4) for _ in range(7)]) for _ in range(1000))
    assert fewest <= sum(language._against_start(gain, start=1.85) == "better" for gain in gains) <= most


@pytest.mark.stackless
@pytest.mark.parametrize(
    ("mean", "margin", "is_none"), [(0.0, 0.1, True), (0.0, 1.0, True), (0.0, 3.0, False), (0.5, 1.0, False)]
)
def test_a_prompt_that_shows_no_gain_has_none_unless_the_noise_could_hide_a_large_one(mean, margin, is_none):
    assert language._is_no_gain(Estimate(mean=mean, low=mean - margin, high=mean + margin), own_loss=6.0) == is_none


@pytest.mark.stackless
def test_training_rows_that_are_passed_for_evaluation_are_called_training_rows():
    data = kit.dataset("Trainer", 32)
    (scores,) = kit.incidents(trained(data=data, init={"eval_dataset": data.select(range(16))}, max_steps=10), "scores")
    assert not scores.details["held_out"] and "training rows" in scores.message
