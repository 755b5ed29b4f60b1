"""The data checks for classifiers, seq2seq models and preferences, and for rows that hold nothing to learn."""

import pytest
import torch
import transformers
from datasets import Dataset

import kit
from kit.faults import trained
from kit.heads import PREFERENCE_KINDS, bert, edited, labelled, pairs, preferring, t5
from robust_trainer import TrainingFault
from robust_trainer.upstream.versions import at_least

CHAT = "{% for m in messages %}<s> {{ m.content }} </s> {% endfor %}{% if add_generation_prompt %}<s> {% endif %}"


def warnings(trainer, code):
    return [each for each in trainer.check() if each.code == code and each.severity != "info"]


def quiet(trainer):
    return [each.code for each in trainer.check() if each.severity != "info"] == []


class Rows(torch.utils.data.Dataset):
    def __init__(self, data):
        self.rows = data.to_list()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, number):
        return self.rows[number]


def test_the_tokens_of_rows_without_labels_are_not_called_supervised():
    rows = [{"input_ids": [5 + row, 6, 7], "start_positions": 1, "end_positions": 2} for row in range(8)]
    trainer = trained(model=bert("QuestionAnswering"), data=Dataset.from_list(rows), max_steps=1)
    (summary,) = kit.incidents(trainer, "data_summary")
    assert (summary.details["after"]["tokens"], summary.details["after"]["supervised_tokens"]) == (24, None)


@pytest.mark.parametrize("kind", PREFERENCE_KINDS)
def test_healthy_preferences_get_a_summary_and_train_as_under_stock(kind):
    ours, stock = (preferring(kind, stock=stock) for stock in (False, True))
    for each in ours, stock:
        each.train()
    (summary,) = kit.incidents(ours, "data_summary")
    rows, answers = (64, 64) if kind == "KTOTrainer" else (32, 64)
    assert summary.details["after"]["rows"] == rows and summary.details["after"]["supervised_tokens"] >= 4 * answers
    assert kit.alarms(ours) == [] and kit.same(kit.weights(ours), kit.weights(stock))


@pytest.mark.parametrize("kind", PREFERENCE_KINDS)
def test_preferences_that_max_length_spoils_are_named(kind):
    long = set(range(3, 32, 3))
    data = edited(pairs(), long, chosen=lambda row: row["chosen"] * 8, rejected=lambda row: row["rejected"] * 8)
    (found,) = warnings(preferring(kind, data, max_length=16), "data_truncated")
    is_traced = kind != "KTOTrainer" or at_least("trl", "1.0")  # the oldest KTO makes its rows out of sight
    assert found.details["dataset_rows"] == (sorted(long) if is_traced else None)
    assert quiet(preferring(kind, data, max_length=found.details["suggested_max_length"]))


@pytest.mark.parametrize("kind", ["DPOTrainer", "RewardTrainer"])
def test_one_long_preference_in_a_hundred_is_tolerated(kind):
    data = edited(pairs(100), {7}, prompt=lambda row: " ".join([row["prompt"]] * 5))
    assert quiet(preferring(kind, data, max_length=16))


@pytest.mark.parametrize("kind", ["DPOTrainer", "RewardTrainer"])
@pytest.mark.parametrize(("same", "warns"), [([4, 9, 11, 20, 30], True), ([4, 9], False)])
def test_identical_pairs_are_named_past_a_filter(kind, same, warns):
    data = edited(pairs(), same, rejected=lambda row: row["chosen"])
    data = edited(data, {0}, prompt=lambda row: " ".join([row["prompt"]] * 5))
    found = warnings(preferring(kind, data, max_length=16), "nothing_to_learn")
    assert [each.details["dataset_rows"] for each in found] == [same] * warns


def test_pairs_that_differ_only_past_the_cut_blame_max_length():
    data = edited(pairs(), range(32), chosen=lambda row: row["rejected"] + " w9")
    (found,) = warnings(preferring("DPOTrainer", data, max_length=8, truncation_mode="keep_start"), "nothing_to_learn")
    assert "only past max_length=8" in found.message


def test_a_preference_with_a_token_that_the_model_lacks():
    data = edited(pairs(), {6}, rejected=lambda row: " w63")
    (found,) = warnings(preferring("DPOTrainer", data, kit.causal_lm(vocab_size=63)), "malformed_row")
    assert found.details["dataset_rows"] == [6] and "rejected" in found.details["column"]


@pytest.mark.parametrize(("labels", "warns"), [([True] * 16, True), ([True] * 15 + [False], False)])
def test_kto_with_one_kind_of_label(labels, warns):
    data = pairs(16).rename_column("chosen", "completion").remove_columns("rejected").add_column("label", labels)
    assert len(warnings(preferring("KTOTrainer", data), "nothing_to_learn")) == warns


@pytest.mark.parametrize("column", ["label", "labels"])
@pytest.mark.parametrize("bad", [3, -1])
def test_a_class_that_the_model_lacks_stops_the_run(column, bad):
    data = labelled([0, 1, 2, bad] * 4, column).shuffle(seed=0)
    with pytest.raises(TrainingFault, match=f"holds {bad}, but the model's classes are 0 to 2") as raised:
        trained(model=bert(num_labels=3), data=data)
    assert raised.value.incident.details["dataset_rows"] == [at for at, row in enumerate(data) if row[column] == bad]


@pytest.mark.parametrize(
    ("config", "labels"),
    [
        ({"num_labels": 3}, [0, 1, 2] * 10 + [-100]),
        ({"num_labels": 1}, [0.5, 7.0, -1.0] * 8),
        ({"num_labels": 2, "problem_type": "multi_label_classification"}, [[0.0, 1.0], [1.0, 1.0]] * 8),
    ],
    ids=["classes", "regression", "several labels"],
)
def test_a_healthy_classifier_is_quiet(config, labels):
    trainer = trained(model=bert(**config), data=labelled(labels))
    assert [each.code for each in trainer.incidents] == ["data_summary"]


def test_the_summary_counts_the_classes():
    (summary,) = kit.incidents(trained(model=bert(), data=labelled([0, 1, 1, 1] * 4)), "data_summary")
    assert summary.details["classes"] == {"0": 4, "1": 12} and "16 rows, 144 tokens" in summary.message


def test_a_loss_of_ones_own_may_read_any_label():
    def loss(outputs, labels, **_):
        return torch.nn.functional.cross_entropy(outputs.logits, labels - 1)

    assert kit.alarms(trained(model=bert(), data=labelled([1, 2] * 8), init={"compute_loss_func": loss})) == []


@pytest.mark.parametrize("wrap", [lambda data: data, Rows], ids=["stored", "made as it is read"])
@pytest.mark.parametrize(("labels", "alarms"), [([1] * 16, ["nothing_to_learn"]), ([1] * 15 + [0], [])])
def test_every_row_has_one_class(wrap, labels, alarms):
    assert kit.alarms(trained(model=bert(), data=wrap(labelled(labels)))) == alarms


def test_a_class_out_of_range_in_a_dataset_of_ones_own_is_named_before_the_crash():
    trainer = kit.make(model=bert(), data=Rows(labelled([1, 2] * 8)))
    with pytest.raises(IndexError):
        trainer.train()
    assert kit.alarms(trainer) == ["malformed_row", "run_crashed"]


def test_tags_out_of_range_and_all_alike():
    def tagged(tags):
        return kit.make(model=bert("TokenClassification", num_labels=3), data=labelled(tags))

    (found,) = warnings(tagged([[0, 1, 2] * 3] * 5 + [[3] + [0] * 8]), "malformed_row")
    assert (found.severity, found.details["dataset_rows"]) == ("error", [5])
    assert warnings(tagged([[-100] + [0] * 8] * 6), "nothing_to_learn")
    assert quiet(tagged([[-100] + [0, 2] * 4] * 6))


@pytest.mark.parametrize(("padding", "alarms"), [(0, ["padding_supervised"]), (-100, [])])
def test_tags_on_padding(padding, alarms):
    data = labelled([[0, 1] * 3 + [padding] * 3] * 16).add_column("attention_mask", [[1] * 6 + [0] * 3] * 16)
    assert kit.alarms(trained(model=bert("TokenClassification"), data=data)) == alarms


@pytest.mark.parametrize("wrap", [lambda data: data, Rows], ids=["stored", "made as it is read"])
@pytest.mark.parametrize(("padding", "alarms"), [(kit.PAD, ["padding_supervised"]), (-100, [])])
def test_padded_targets(wrap, padding, alarms):
    data = wrap(labelled([[5 + row, kit.EOS] + [padding] * 3 for row in range(16)]))
    assert len(warnings(kit.make(model=t5(), data=data), "padding_supervised")) == len(alarms)
    assert kit.alarms(trained(model=t5(), data=data)) == alarms


def test_targets_out_of_range_masked_or_empty():
    def seq2seq(labels):
        model = t5()
        collator = transformers.DataCollatorForSeq2Seq(kit.tokenizer(), model)
        return kit.make(model=model, data=labelled(labels), init={"data_collator": collator})

    good = [[5 + row, kit.EOS] for row in range(10)]
    assert warnings(seq2seq([*good, [64, kit.EOS]]), "malformed_row")[0].details["dataset_rows"] == [10]
    assert warnings(seq2seq([[-100], *good]), "data_truncated")[0].details["dataset_rows"] == [0]
    assert warnings(seq2seq(good[:2] + [[kit.EOS]] * 4), "nothing_to_learn")[0].details["dataset_rows"] == [2, 3, 4, 5]
    assert quiet(seq2seq(good + [[kit.EOS]] * 4))


@pytest.mark.parametrize(("masked", "warns"), [([3, 17, 30], True), ([3], False)])
def test_rows_of_a_plain_trainer_that_are_masked_whole(masked, warns):
    data = edited(kit.dataset("Trainer"), masked, labels=lambda row: [-100] * 9)
    assert [each.details["dataset_rows"] for each in warnings(kit.make(data=data), "data_truncated")] == [
        masked
    ] * warns


@pytest.mark.skipif(not at_least("trl", "1.0"), reason="it has no bfd_split")
def test_bfd_split_cuts_answers_from_their_prompts():
    def split(data):
        return kit.make("SFTTrainer", data=data, packing=True, packing_strategy="bfd_split", max_length=12)

    data = pairs().rename_column("chosen", "completion").remove_columns("rejected")
    long = edited(data, {2, 9, 20}, completion=lambda row: row["completion"] * 5)
    (found,) = warnings(split(long), "data_truncated")
    assert "without the question" in found.message and found.details["dataset_rows"] == [2, 9, 20]
    assert quiet(split(data)) and quiet(split(Dataset.from_dict({"text": kit.sentences(32, 0, 20, 30)})))


@pytest.mark.parametrize("form", ["prompt and completion", "conversation"])
@pytest.mark.parametrize(("empty", "warns"), [(range(4, 32), True), (range(4), False)])
def test_empty_answers(form, empty, warns):
    data = edited(pairs(), empty, chosen=lambda row: "")
    if form == "conversation":
        turns = (("user", "prompt"), ("assistant", "chosen"))
        rows = [{"messages": [{"role": role, "content": row[name]} for role, name in turns]} for row in data]
    else:
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in data]
    tokenizer = kit.tokenizer()
    tokenizer.chat_template = CHAT
    trainer = kit.make("SFTTrainer", data=Dataset.from_list(rows), init={"processing_class": tokenizer})
    assert [each.details["dataset_rows"] for each in warnings(trainer, "nothing_to_learn")] == [list(empty)] * warns


def with_template(texts, chat_template=None):
    """SFT on these texts, whose tokenizer also has the words of a template."""
    tokenizer = kit.tokenizer()
    tokenizer.add_tokens(["Question", "Answer", ":", "User", "Bot", "{", "}"])
    tokenizer.chat_template = chat_template
    model = kit.causal_lm(vocab_size=len(tokenizer))
    return kit.make("SFTTrainer", model=model, data=Dataset.from_list(texts), init={"processing_class": tokenizer})


@pytest.mark.parametrize(
    ("template", "cue"),
    [
        ("Question: {prompt}\nAnswer:", "Answer :"),
        ("{prompt}\n\nAnswer: \n", "Answer :"),
        ("Question: {prompt}\nAnswer: {{w9}}", "Answer : { w9 }"),
        ("Question: {prompt}\nAnswer: {chosen}", None),
        ("Question: {prompt}\nAnswer: {{}}", None),  # an empty JSON object
        ("User: {prompt}\nBot: {chosen}\nUser:", None),  # generation stops at the user's next turn
    ],
)
def test_texts_that_end_where_their_answer_should_begin(template, cue):
    found = warnings(with_template([{"text": template.format(**row)} for row in pairs()]), "nothing_to_learn")
    assert [f'end with "{cue}"' in each.message for each in found] == [True] * bool(cue)


def test_a_column_of_prompts_that_is_left_beside_tokens_is_no_conversation():
    rows = [
        {"prompt": [{"role": "user", "content": row["prompt"]}], **kit.tokenizer()(row["prompt"] + row["chosen"])}
        for row in pairs()
    ]
    assert warnings(with_template(rows, CHAT), "nothing_to_learn") == []


def test_a_text_without_an_answer_is_found_behind_its_padding():
    tokenizer = kit.tokenizer()
    tokenizer.add_tokens(["Answer", ":"])
    rows = [tokenizer(f"{row['prompt']} Answer: </s>", padding="max_length", max_length=24) for row in pairs()]
    init = {"data_collator": transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)}
    trainer = kit.make(
        model=kit.causal_lm(vocab_size=len(tokenizer)),
        data=Dataset.from_list([dict(row) for row in rows]),
        init=init | {"processing_class": tokenizer},
    )
    assert [each.details["cause"] for each in warnings(trainer, "nothing_to_learn")] == ["no answers"]


@pytest.mark.parametrize("is_rendered", [False, True])
@pytest.mark.parametrize("has_answers", [False, True])
def test_conversations_without_a_turn_of_the_assistant(is_rendered, has_answers):
    template = (
        "{% for m in messages %}{{ 'User' if m.role == 'user' else 'Bot' }} {{ m.content }} </s> {% endfor %}"
        "{% if add_generation_prompt %}Bot {% endif %}"
    )

    def row_of(pair):
        if is_rendered:
            return {"text": f"User {pair['prompt']} </s> Bot {pair['chosen'] * has_answers}"}
        turns = [{"role": "user", "content": pair["prompt"]}, {"role": "assistant", "content": pair["chosen"]}]
        return {"messages": turns[: 1 + has_answers]}

    found = warnings(with_template([row_of(pair) for pair in pairs()], template), "nothing_to_learn")
    assert len(found) == (not has_answers)
