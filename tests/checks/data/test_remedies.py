"""Each remedy for the data, applied as its message words it, takes the fault away and brings no other."""

import re

import pytest
import torch
import transformers
from datasets import Dataset
from tokenizers.processors import TemplateProcessing

import kit
from kit import EOS
from kit.heads import edited, pairs, preferring
from robust_trainer.upstream.trl import chat
from tests.checks.data.test_batches import collator, masking_by_id, texts
from tests.checks.data.test_batches import tokenizer as words
from tests.checks.data.test_templates import ALPACA, CHATML, chats, make, model_for, tokenized, tokenizer, turns

NO_END = ALPACA.replace("{{ eos_token }}", "\n\n")
CALLS = "{{ tools | tojson if tools }}" + CHATML.replace(
    "{{ m.content }}", "{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
)


def loud(trainer):
    return [each for each in trainer.check() if each.severity != "info"]


def the_one(trainer, code):
    (found,) = loud(trainer)
    assert found.code == code
    return found.message


def of_ids(ids, collate, tokens, **columns):
    data = Dataset.from_dict({"input_ids": ids} | columns)
    return kit.make(data=data, init={"data_collator": collate, "processing_class": tokens})


@pytest.mark.parametrize("remedy", ["pad token", "collator"])
def test_an_end_token_that_the_collator_would_mask(remedy):
    tokens, ids = words("</s>"), texts(end=())
    message = the_one(of_ids(ids, masking_by_id(tokens), tokens), "eos_not_supervised")
    assert all(part in message for part in ("append it", "tokenizer.unk_token", "DataCollatorForSeq2Seq"))
    ids = [[*row, EOS] for row in ids]
    assert "append" not in the_one(of_ids(ids, masking_by_id(tokens), tokens), "eos_not_supervised")
    if remedy == "pad token":
        tokens.pad_token = tokens.unk_token
        assert loud(of_ids(ids, masking_by_id(tokens), tokens)) == []
    else:
        assert loud(of_ids(ids, transformers.DataCollatorForSeq2Seq(tokens), tokens, labels=ids)) == []


def test_an_end_token_outside_the_loss_mask_does_not_blame_the_pad_token():
    tokens, ids = words("</s>"), texts()
    collate = transformers.DataCollatorForSeq2Seq(tokens)
    message = the_one(of_ids(ids, collate, tokens, labels=[[*row[:-1], -100] for row in ids]), "eos_not_supervised")
    assert "extend the labels" in message and "pad token" not in message
    assert loud(of_ids(ids, collate, tokens, labels=ids)) == []


@pytest.mark.parametrize("packing", [{}, {"packing": True}, {"packing": True, "packing_strategy": "wrapped"}])
def test_a_template_that_ends_no_reply(packing):
    assert "{{ eos_token }}" in the_one(make(tokenizer(NO_END), **packing), "eos_not_supervised")
    assert loud(make(tokenizer(ALPACA), **packing)) == []


def test_a_stop_token_after_the_question_does_not_end_the_reply():
    template = NO_END.replace("{% else %}", "{{ eos_token }}{% else %}")
    the_one(make(tokenizer(template)), "eos_not_supervised")


def test_replies_may_bring_their_own_end():
    assert loud(make(tokenizer(NO_END), chats(lambda question, answer: turns(question, f"{answer}<|im_end|>")))) == []


@pytest.mark.parametrize(("end", "codes"), [((), ["eos_not_supervised"]), ((EOS,), [])])
def test_answers_that_are_packed_without_boundaries(end, codes):
    examples = texts(end=end, lengths=(7, 9), rows=40)
    ids = torch.tensor([token for row in examples for token in row][:256]).view(8, 32)
    labels = torch.tensor([token for row in examples for token in [-100] * 3 + row[3:]][:256]).view(8, 32)
    trainer = of_ids(ids.tolist(), transformers.default_data_collator, words(), labels=labels.tolist())
    assert [each.code for each in loud(trainer)] == codes


def test_padding_that_is_masked_by_position_keeps_the_end_token():
    def masked(batch):
        return batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)

    tokens = words("</s>")
    faulty = collator(lambda batch: batch["input_ids"].clone(), pad=EOS)
    assert "by attention_mask" in the_one(of_ids(texts(), faulty, tokens), "padding_supervised")
    assert loud(of_ids(texts(), collator(masked, pad=EOS), tokens)) == []


def test_a_second_start_token():
    tokens = words()
    tokens.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", kit.BOS)])
    sentences = [f"<s> {text} </s>" for text in kit.sentences(16)]
    assert "add_special_tokens=False" in the_one(of_ids(tokens(sentences).input_ids, collator(), tokens), "double_bos")
    assert loud(of_ids(tokens(sentences, add_special_tokens=False).input_ids, collator(), tokens)) == []


def advised_length(message):
    return int(re.search(r"max_length=(\d+) would keep", message)[1])


@pytest.mark.parametrize(("max_length", "code"), [(3, "no_supervised_tokens"), (6, "data_truncated")])
def test_the_advised_max_length(max_length, code):
    data = pairs().rename_column("chosen", "completion").remove_columns("rejected")
    message = the_one(kit.make("SFTTrainer", data=data, max_length=max_length), code)
    mended = kit.make("SFTTrainer", data=data, max_length=advised_length(message))
    assert loud(mended) == [] and len(mended.train_dataset) == len(data)


@pytest.mark.parametrize("kind", ["DPOTrainer", "KTOTrainer", "RewardTrainer"])
def test_the_advised_max_length_for_preferences(kind):
    data = edited(pairs(), range(0, 32, 3), chosen=lambda row: row["chosen"] * 8)
    message = the_one(preferring(kind, data, max_length=16), "data_truncated")
    assert loud(preferring(kind, data, max_length=advised_length(message))) == []


def test_pairs_that_differ_only_past_max_length():
    data = edited(pairs(), range(32), chosen=lambda row: row["rejected"] + " w9")
    found = loud(preferring("DPOTrainer", data, max_length=8, truncation_mode="keep_start"))
    assert any("raise it" in each.message for each in found)
    assert loud(preferring("DPOTrainer", data, max_length=16, truncation_mode="keep_start")) == []


def test_the_advised_stop_token():
    tokens = tokenizer(eos="</s>")
    model = model_for(tokens)

    def trainer():
        init = {"data_collator": transformers.DataCollatorForSeq2Seq(tokens)}
        return make(tokens, tokenized(tokens), "Trainer", model, init)

    remedy = the_one(trainer(), "stop_token_mismatch").rpartition("\nSet ")[2].removesuffix(".")
    exec(remedy.replace(" and ", "\n"), {"tokenizer": tokens, "model": model})
    assert loud(trainer()) == []


def test_markers_that_are_added_as_advised():
    tokens = tokenizer(markers=(), eos="</s>")
    model = model_for(tokens)
    (found,) = (each for each in loud(make(tokens, model=model)) if each.code == "template_mismatch")
    tokens.add_special_tokens({"additional_special_tokens": found.details["markers"]})
    model.resize_token_embeddings(len(tokens))
    assert "tokenizer.eos_token" in found.message
    tokens.eos_token = "<|im_end|>"
    assert loud(make(tokens, model=model)) == []


def test_a_template_that_is_applied_twice_until_its_text_is_passed_as_text():
    tokens = tokenizer()
    formatted = tokens.apply_chat_template(list(chats()["messages"]), tokenize=False)
    twice = Dataset.from_dict({"messages": [turns(text, "Yes.") for text in formatted]})
    assert "column named text" in the_one(make(tokens, twice), "template_mismatch")
    assert [each.code for each in loud(make(tokens, Dataset.from_dict({"text": formatted})))] == []


def tool_rows(where, tools=(("weather", "city"), ("stock", "ticker"))):
    for number in range(8):
        name, key = tools[number % len(tools)]
        messages = turns(f"{name} {number}", f"I will look up {number}.")
        if where == "calls":
            messages[1]["tool_calls"] = [{"function": {"name": name, "arguments": {key: str(number), "unit": None}}}]
            yield {"messages": messages}
        else:
            schema = {"name": name, "parameters": {"properties": {key: {"type": "string"}}}}
            yield {"messages": messages, "tools": [{"type": "function", "function": schema}]}


def with_tools(kind, data, template=CALLS):
    tokens = tokenizer(template)
    return make(tokens, data, kind, init={"ref_model": model_for(tokens)} if kind == "DPOTrainer" else None)


@pytest.mark.parametrize("kind", ["SFTTrainer", "DPOTrainer"])
@pytest.mark.parametrize("where", ["calls", "schemas"])
def test_nulls_in_tools_are_named_exactly_where_the_model_gets_them(kind, where):
    rows = list(tool_rows(where))
    if kind == "DPOTrainer":
        for row in rows:
            question, answer = row.pop("messages")
            row |= {"prompt": [question], "chosen": [answer], "rejected": turns("", "No.")[1:]}

    def gets_nulls(trainer):
        row = trainer.train_dataset[0]
        ids = row.get("input_ids") or [token for part in chat.prompt_and_answer(row) for token in part]
        return "null" in trainer.processing_class.decode(ids).replace('"unit": null', "")

    names = {"dataset": Dataset.from_list(rows), "Dataset": Dataset}
    trainer = with_tools(kind, names["dataset"])
    if not gets_nulls(trainer):
        assert loud(trainer) == []
        return
    rebuild, imports = re.search(r"JSON: (.*) \((from .*)\)", the_one(trainer, "tool_calls_padded")).groups()
    exec(f"{imports}\n{rebuild}", names)
    mended = with_tools(kind, names["dataset"])
    assert loud(mended) == [] and not gets_nulls(mended) and len(mended.train_dataset) == len(rows)


def test_a_null_of_the_tools_own_and_nulls_that_the_template_skips_are_quiet():
    assert loud(with_tools("SFTTrainer", Dataset.from_list(list(tool_rows("calls", [("weather", "city")]))))) == []
    template = CALLS.replace("call.function | tojson", "call.function.name")
    assert loud(with_tools("SFTTrainer", Dataset.from_list(list(tool_rows("calls"))), template)) == []
