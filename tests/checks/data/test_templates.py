"""Training matches inference: what the chat template keeps, its markers, and the token that ends an answer."""

import contextlib
import re
from pathlib import Path

import jinja2
import peft
import pytest
import transformers
import trl
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import kit
from kit import real
from kit.faults import lora, stream, trained

CODES = ("template_drops_content", "template_mismatch", "stop_token_mismatch", "tokens_untrainable")
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ALPACA = (
    "{% for m in messages %}{% if m.role == 'user' %}### Instruction:\n{{ m.content }}\n\n{% else %}### Response:\n"
    "{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}{% if add_generation_prompt %}### Response:\n{% endif %}"
)
PAIRS = real.questions_and_answers()[:16]


def tokenizer(template=CHATML, markers=("<|im_start|>", "<|im_end|>"), eos="<|im_end|>"):
    """It reads bytes, so that any text survives it."""
    core = Tokenizer(models.BPE({each: at for at, each in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token=eos,
        model_input_names=["input_ids", "attention_mask"],
    )
    made.add_tokens([*markers, "</s>"], special_tokens=True)
    made.chat_template = template
    return made


def model_for(tokens, **more):
    ids = {f"{name}_token_id": getattr(tokens, f"{name}_token_id") for name in ("pad", "bos", "eos")}
    return kit.causal_lm(vocab_size=len(tokens), max_position_embeddings=4096, **ids | more)


def turns(question, answer, role="assistant"):
    return [{"role": "user", "content": question}, {"role": role, "content": answer}]


def chats(shape=turns):
    return Dataset.from_list([{"messages": shape(*pair)} for pair in PAIRS])


def make(tokens, data=None, kind="SFTTrainer", model=None, init=None, **settings):
    init = {"processing_class": tokens} | (init or {})
    settings |= {"max_length": 2048} if kind == "SFTTrainer" else {}
    data = chats() if data is None else data
    return kit.make(kind, model=model or model_for(tokens), data=data, init=init, max_steps=1, **settings)


def said(trainer, severity="warning"):
    """What `check()` says, so before any step."""
    found = trainer.check()
    assert [each.message for each in found if each.code == "check_skipped"] == []
    return [each for each in found if each.code in CODES and each.severity == severity]


def causes(trainer):
    return [(each.code, each.details.get("cause")) for each in said(trainer)]


@pytest.mark.parametrize("template", [CHATML, ALPACA])
@pytest.mark.parametrize("packing", [False, True])
def test_a_fitting_template_is_quiet(template, packing):
    assert said(make(tokenizer(template), packing=packing)) == []


def test_a_role_that_the_template_does_not_know():
    template = CHATML.replace("in messages", "in messages if m.role in ('user', 'assistant')")
    (incident,) = said(make(tokenizer(template), chats(lambda *pair: turns(*pair, role="gpt"))))
    assert incident.code == "template_drops_content" and incident.details["roles"] == {"gpt": 16}
    assert PAIRS[0][1][:20] in incident.message
    assert said(make(tokenizer(template), chats(lambda *pair: turns(*pair, role="assistant")))) == []


def test_a_system_prompt_that_is_dropped_also_for_rl():
    system = [{"role": "system", "content": "Answer in French."}]
    data = Dataset.from_list([{"prompt": system + turns(*pair)[:1]} for pair in PAIRS])
    template = CHATML.replace("in messages", "in messages if m.role != 'system'")
    assert "Answer in French." in said(make(tokenizer(template), data, "GRPOTrainer"))[0].message
    assert said(make(tokenizer(), data, "GRPOTrainer")) == []


@pytest.mark.parametrize(("condition", "drops"), [("true", True), ("not loop.last", False)])
def test_reasoning_may_be_dropped_from_earlier_turns_only(condition, drops):
    template = CHATML.replace("m.content", f"m.content.split('</think>')[-1] if {condition} else m.content")

    def two_rounds(question, answer):
        return turns("Ready?", f"<think>{question[::-1]}</think>Yes.") + turns(question, f"<think>{answer}</think>42")

    assert causes(make(tokenizer(template), chats(two_rounds))) == [("template_drops_content", "answers")] * drops


def test_a_stream_of_conversations_is_not_read_and_the_run_says_so():
    skipped = [each.message for each in make(tokenizer(), stream(chats())).check() if each.code == "check_skipped"]
    assert sum("chat template keeps the content" in each for each in skipped) == 1


@pytest.mark.parametrize("kind", ["DPOTrainer", "RewardTrainer"])
def test_preference_pairs_are_conversations_too(kind):
    def trainer(tokens):
        rows = [
            {"prompt": turns(*each)[:1], "chosen": turns(*each)[1:], "rejected": turns("", "No.")[1:]} for each in PAIRS
        ]
        model = model_for(tokens, num_labels=1)
        if kind == "RewardTrainer":
            model = transformers.AutoModelForSequenceClassification.from_config(model.config)
        init = {"ref_model": model_for(tokens)} if kind == "DPOTrainer" else {}
        return make(tokens, Dataset.from_list(rows), kind, model, init, max_length=2048)

    assert causes(trainer(tokenizer())) == []
    assert causes(trainer(tokenizer(CHATML.replace("m.content", "''")))) == [("template_drops_content", "turns")]
    assert causes(trainer(tokenizer(markers=(), eos="</s>"))) == [("template_mismatch", "markers")]


def test_a_script_that_formats_the_rows_itself_does_not_use_the_template():
    init = {"formatting_func": lambda row: " ".join(each["content"] for each in row["messages"])}
    data = chats().rename_column("messages", "turns").map(lambda row: {"messages": row["turns"]})
    trainer = make(tokenizer(CHATML.replace("{{ m.content }}", "")), data.remove_columns("turns"), init=init)
    theirs = "".join(map(trainer.processing_class.decode, trainer.train_dataset["input_ids"]))
    assert bool(said(trainer)) == (PAIRS[0][1] not in theirs)


@pytest.mark.parametrize("kind", ["SFTTrainer", "GRPOTrainer"])
def test_markers_of_another_tokenizer(kind):
    data = None if kind == "SFTTrainer" else Dataset.from_list([{"prompt": turns(*pair)[:1]} for pair in PAIRS])
    (incident,) = said(make(tokenizer(markers=(), eos="</s>"), data, kind))
    assert incident.details == {"cause": "markers", "markers": ["<|im_end|>", "<|im_start|>"]}


def plain_text(pattern):
    return Dataset.from_dict({"text": [pattern.format(*pair) for pair in PAIRS]})


@pytest.mark.parametrize("template", [None, ALPACA], ids=["no template", "a template"])
@pytest.mark.parametrize(
    "pattern",
    [
        "<|question|>{}<|answer|>{}",
        "<|start|>{}<|sep|>{}<|end|>",
        "<|INPUT|>\n{}\n<|/INPUT|>\n<|OUTPUT|>\n{}<|end_of_answer|>",
        "<\uff5cfrage\uff5c>{}<\uff5cantwort\uff5c>{}",
        "<|user|>{}<|assistant|>{}",
    ],
)
def test_separators_of_the_users_own_are_quiet(pattern, template):
    trainer = make(tokenizer(template, (), "</s>"), plain_text(pattern))
    assert said(trainer) + said(trainer, "info") == []


def test_a_template_with_separators_of_the_users_own_is_only_a_note():
    template = ALPACA.replace("### Instruction:", "<|question|>").replace("### Response:", "<|answer|>")
    trainer = make(tokenizer(template, (), "</s>"))
    assert said(trainer) == []
    assert [each.details["markers"] for each in said(trainer, "info")] == [["<|question|>", "<|answer|>"]]


@pytest.mark.parametrize(
    ("pattern", "markers"),
    [
        ("<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>", ["<|im_start|>", "<|im_end|>"]),
        ("<|question|>{}<|answer|>{}<|eot_id|>", ["<|eot_id|>"]),
        ("<|user|>{}<|end|><|assistant|>{}<|end|>", ["<|end|>"]),
        ("<start_of_turn>user\n{}<end_of_turn><start_of_turn>model\n{}", ["<start_of_turn>", "<end_of_turn>"]),
    ],
)
def test_plain_text_in_another_models_format_is_named_until_its_markers_are_tokens(pattern, markers):
    (incident,) = said(make(tokenizer(None, (), "</s>"), plain_text(pattern)))
    assert incident.details == {"cause": "markers", "markers": markers}
    assert ("template_mismatch", "markers") not in causes(make(tokenizer(None, markers, "</s>"), plain_text(pattern)))


def test_markers_that_the_rows_themselves_speak_of_are_text():
    assert said(make(tokenizer(), chats(lambda question, answer: turns(f"{question} <|eot_id|>", answer)))) == []


def test_a_template_that_is_applied_twice():
    tokens = tokenizer()

    def formatted(question, answer):
        return turns(tokens.apply_chat_template(turns(question, answer)[:1], tokenize=False), answer)

    (incident,) = said(make(tokens, chats(formatted)))
    assert incident.details["cause"] == "twice" and r"<|im_start|>user\n<|im_start|>user" in incident.message


@pytest.mark.parametrize(
    ("cue", "differs"),
    [("<|im_start|>model\n", True), ("", False), ("<|im_start|>assistant\n<think>\n", False)],
)
def test_a_generation_prompt_that_training_never_shows(cue, differs):
    template = CHATML.replace("%}<|im_start|>assistant\n", f"%}}{cue}")
    assert causes(make(tokenizer(template))) == [("template_mismatch", "generation_prompt")] * differs


def test_no_generation_prompt_at_all_matters_where_the_header_is_not_learnt():
    template = CHATML.partition("{% if add_generation_prompt")[0].replace(
        "{{ m.content }}<|im_end|>",
        "{% if m.role == 'user' %}{{ m.content }}<|im_end|>{% else %}"
        "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}{% endif %}",
    )
    assert causes(make(tokenizer(template), assistant_only_loss=True)) == [("template_mismatch", "generation_prompt")]
    assert causes(make(tokenizer(template))) == []


def tokenized(tokens):
    texts = tokens.apply_chat_template(list(chats()["messages"]), tokenize=False)
    return Dataset.from_dict({"input_ids": (ids := tokens(texts)["input_ids"]), "labels": ids})


@pytest.mark.parametrize("kind_of_data", [lambda data: data, stream, Dataset.to_list], ids=["table", "stream", "list"])
@pytest.mark.parametrize("stops_there", [False, True])
def test_answers_that_end_with_a_token_at_which_nothing_stops(stops_there, kind_of_data):
    tokens = tokenizer(eos="</s>")
    model, end = model_for(tokens), tokens.convert_tokens_to_ids("<|im_end|>")
    model.generation_config.eos_token_id = [tokens.eos_token_id, *[end] * stops_there]
    init = {"processing_class": tokens, "data_collator": transformers.DataCollatorForSeq2Seq(tokens)}
    found = kit.incidents(trained(model=model, data=kind_of_data(tokenized(tokens)), init=init), "stop_token_mismatch")
    assert [each.details["token"] for each in found] == [end] * (not stops_there)
    assert all("'<|im_end|>'" in each.message and f"eos_token_id = [{end}, " in each.message for each in found)


def test_what_upstream_mends_by_itself_is_quiet():
    tokens = tokenizer(eos="</s>")
    trainer = make(tokens, eos_token="<|im_end|>")
    assert said(trainer) == []
    trainer.train()
    assert tokens.convert_tokens_to_ids("<|im_end|>") in trainer.model.generation_config.eos_token_id
    assert kit.incidents(trainer, "stop_token_mismatch") == []


def test_an_adapter_does_not_carry_the_mended_stop_token():
    model_for(tokens := tokenizer(), eos_token_id=tokens.convert_tokens_to_ids("</s>")).save_pretrained("base")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), lora())
    assert [each.code for each in said(make(tokens, model=model), "info")] == ["stop_token_mismatch"]


SHIPPED = sorted(Path(trl.__file__).parent.glob("chat_templates/*.jinja"))
MARKER = re.compile(r"<[^<>\s{}'\"~+]{1,40}>|\[/?[A-Z_a-z]{3,}\]")


IN_PARTS = (
    "{% set all = namespace(turns=[]) %}{% for m in messages %}{% set parts = [{'type': 'text', 'text': m.content}] %}"
    "{% set all.turns = all.turns + [{'role': m.role, 'content': parts}] %}{% endfor %}{% set messages = all.turns %}"
)


def rendered(template):
    with contextlib.suppress(TypeError, jinja2.TemplateError):
        return tokenizer(template, (), "</s>").apply_chat_template(turns("question", "ANSWER"), tokenize=False)
    return ""


@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: file.stem)
def test_every_template_that_trl_ships_is_quiet(file):
    """Each marker is a token, and the last one ends the text. A processor's template gets its text in parts."""
    template = file.read_text()
    template = template if "ANSWER" in rendered(template) else IN_PARTS + template
    _, answer, ending = rendered(template).rpartition("ANSWER")
    tokens = tokenizer(template, MARKER.findall(rendered(template) + template), ["</s>", *MARKER.findall(ending)][-1])
    assert answer and [each.message for each in said(make(tokens, chats().take(4)))] == []
