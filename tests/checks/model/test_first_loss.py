"""A pretrained model that starts near chance, and answers that do not belong to their prompts."""

import copy
import random

import peft
import pytest
import torch
import transformers
from datasets import Dataset
from safetensors.torch import load_file, save_file
from tokenizers import models

import kit
from kit import planted, real
from kit.faults import lora, stream, trained
from kit.pretrained import count, counter, words
from robust_trainer.data.exchanges import exchanges
from robust_trainer.data.sample import Document, stored_documents
from robust_trainer.probes import scoring
from robust_trainer.probes.forward import forward_passes

CODES = {"tokenizer_mismatch", "weights_not_loaded", "labels_mismatch", "answers_unrelated", "tokens_untrainable"}
PROMPTS = [count(7 * row, 10) for row in range(32)]
ANSWERS = [count(7 * row + 10, 9) for row in range(32)]
SHUFFLED = ANSWERS[5:] + ANSWERS[:5]
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }} {% else %}<s> {{ m.content }} </s>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<s> {% endif %}"
)


def found(source):
    return [each.code for each in getattr(source, "incidents", source) if each.code in CODES]


def rows(ids, labels=None):
    return Dataset.from_dict({"input_ids": ids, "labels": labels or ids})


def problems(prompts=PROMPTS, answers=ANSWERS):
    return Dataset.from_dict({"prompt": list(map(words, prompts)), "completion": [f" {words(a)}" for a in answers]})


def noise(length, seed):
    rng = random.Random(seed)
    return [[rng.randrange(4, 64) for _ in range(length)] for _ in range(32)]


def foreign_tokenizer():
    tokenizer = kit.tokenizer()
    names = ["<pad>", "<s>", "</s>", "<unk>", *random.Random(0).sample(kit.WORDS, 60)]
    tokenizer.backend_tokenizer.model = models.WordLevel({name: at for at, name in enumerate(names)}, unk_token="<unk>")
    return tokenizer


def sft(model, data, tokenizer=None, **settings):
    init = {"processing_class": tokenizer or kit.tokenizer()}
    return kit.make("SFTTrainer", model=model, data=data, init=init, **{"max_steps": 2} | settings)


def test_a_healthy_start_is_quiet_costs_five_passes_and_leaves_the_run_as_it_was(monkeypatch):
    sizes = []
    normalised = scoring._normalised
    monkeypatch.setattr(scoring, "_normalised", lambda logits: sizes.append(len(logits)) or normalised(logits))
    ours = sft(counter(attention_dropout=0.1), problems())
    ours.train()
    theirs = sft(counter(attention_dropout=0.1), problems(), stock=True)
    theirs.train()
    assert found(ours) == [] and kit.same(kit.weights(ours), kit.weights(theirs))
    assert sorted(sizes) == [9, 9, 9, 9, 10]  # only the answers' logits, with the end token for the loss


@pytest.mark.stackless
def test_the_mean_loss_is_the_models_own():
    trainer = kit.make(model=counter())
    ids = torch.tensor([PROMPTS[0] + SHUFFLED[0]])
    labels = ids.masked_fill(torch.arange(19) < 8, -100)
    with forward_passes(trainer) as forward:
        loss = scoring.mean_loss(forward, [Document(ids=ids[0].numpy(), labels=labels[0].numpy())])
    assert loss == pytest.approx(trainer.model(input_ids=ids, labels=labels).loss.item(), rel=1e-4)
    assert scoring.chance_loss(trainer.model) == pytest.approx(4.159, abs=1e-3)


def test_another_models_tokenizer_is_named_in_the_place_of_untrainable_tokens_and_its_own_mends_it():
    def adapted():
        model = counter()
        model.lm_head.weight.data[kit.EOS] = 0
        return peft.get_peft_model(model, lora())

    trainer = sft(adapted(), problems(), foreign_tokenizer())
    assert found(trainer.check()) == ["tokenizer_mismatch"]
    trainer.train()
    (incident,) = (each for each in trainer.incidents if each.code in CODES)
    assert incident.details["control_loss"] < 1 < incident.details["chance"] < incident.details["loss"]
    assert "AutoTokenizer.from_pretrained('counter')" in incident.message
    own = transformers.AutoTokenizer.from_pretrained("counter")
    assert found(sft(adapted(), problems(), own).check()) == ["tokens_untrainable"]


def test_the_rows_of_a_stream_are_judged_in_the_first_step():
    tokenizer = foreign_tokenizer()
    data = stream(rows(tokenizer(list(map(words, PROMPTS)))["input_ids"]))
    trainer = trained(model=counter(), data=data, init={"processing_class": tokenizer}, max_steps=1)
    assert [each.step for each in kit.incidents(trainer, "tokenizer_mismatch")] == [1]


@pytest.mark.parametrize("renamed", ["", "model.layers."])
def test_weights_that_did_not_load_and_a_checkpoint_that_is_saved_again(renamed):
    unwrapped = counter()
    tensors = load_file("counter/model.safetensors")
    is_lost = {name: name.startswith(renamed) or name == "lm_head.weight" for name in tensors}
    tensors = {"_orig_mod." * is_lost[name] + name: tensor.clone() for name, tensor in tensors.items()}
    unwrapped.config.save_pretrained("compiled")
    save_file(tensors, "compiled/model.safetensors", {"format": "pt"})

    def check():
        model = transformers.AutoModelForCausalLM.from_pretrained("compiled")
        return kit.make(model=model, data=rows(PROMPTS)).check()

    (incident,) = (each for each in check() if each.code in CODES)
    assert incident.code == "weights_not_loaded" and "lm_head.weight" in incident.details["weights"]
    assert ("model.embed_tokens.weight" in incident.details["weights"]) == (not renamed)
    unwrapped.save_pretrained("compiled")
    assert found(check()) == []


def test_weights_that_loading_has_renamed_are_not_missing():
    """A copy has lost the marks of loading, so names decide. Newer releases rename the router of this model."""
    model = copy.deepcopy(planted.experts())
    assert found(kit.make(model=model, data=rows(PROMPTS)).check()) == []


def test_labels_that_are_not_the_inputs_and_labels_that_are():
    apart = rows([prompt[:9] for prompt in PROMPTS], ANSWERS)
    assert found(kit.make(model=counter(), data=apart).check()) == ["labels_mismatch"]
    assert found(trained(model=counter(), data=rows(PROMPTS, noise(10, 0)), max_steps=3)) == ["labels_mismatch"]
    joined = rows([p + a for p, a in zip(PROMPTS, ANSWERS, strict=True)], [[-100] * 10 + a for a in ANSWERS])
    assert found(trained(model=counter(), data=joined, max_steps=3)) == []


def test_a_shift_that_the_first_step_has_shown_is_not_said_again():
    data = rows(PROMPTS, [count(7 * row + 1, 10) for row in range(32)])
    trainer = trained(model=counter(), data=data, max_steps=3)
    assert "labels_shifted" in kit.alarms(trainer) and found(trainer) == []


def with_new_tokens():
    model = counter()
    model.resize_token_embeddings(80, mean_resizing=False)
    return model, rows([[*prompt[:2], *(64 + token % 16 for token in prompt)] for prompt in PROMPTS])


def random_weights():
    kit.causal_lm().save_pretrained("random")
    return transformers.AutoModelForCausalLM.from_pretrained("random"), rows(PROMPTS)


def from_scratch():
    config = transformers.AutoConfig.from_pretrained(counter().name_or_path, num_hidden_layers=2)
    return transformers.AutoModelForCausalLM.from_config(config), rows(PROMPTS)


def unexpected_answers():
    ids = [prompt + answer for prompt, answer in zip(PROMPTS, noise(9, 0), strict=True)]
    return counter(), rows(ids, [[-100] * 10 + row[10:] for row in ids])


@pytest.mark.parametrize(
    "script",
    [with_new_tokens, random_weights, from_scratch, unexpected_answers, lambda: (counter(), rows(noise(12, 0)))],
)
def test_a_high_start_on_purpose_is_quiet(script):
    model, data = script()
    assert found(trained(model=model, data=data, max_steps=2)) == []


@pytest.mark.parametrize(("answers", "expected"), [(ANSWERS, []), (SHUFFLED, ["answers_unrelated"])])
def test_columns_that_were_shuffled_apart(answers, expected):
    trainer = sft(counter(), problems(answers=answers))
    trainer.train()
    assert found(trainer) == expected


@pytest.mark.parametrize(
    ("prompts", "answers"),
    [
        (PROMPTS, [count(row % 3 * 20, 9) for row in range(32)]),
        (PROMPTS, [answer[:2] for answer in SHUFFLED]),
        (noise(10, 1), ANSWERS),
        ([PROMPTS[0]] * 32, ANSWERS),
    ],
    ids=["classes", "short", "keys to learn by heart", "one prompt"],
)
def test_answers_that_their_prompts_cannot_explain_yet_are_quiet(prompts, answers):
    assert found(sft(counter(), problems(prompts, answers)).check()) == []


@pytest.mark.stackless
def test_a_chat_without_masks_is_split_where_the_template_opens_the_reply():
    tokenizer = kit.tokenizer()
    tokenizer.chat_template = TEMPLATE
    turns = [{"role": "user", "content": words(PROMPTS[0])}, {"role": "assistant", "content": words(ANSWERS[0])}]
    trainer = sft(counter(), Dataset.from_dict({"messages": [turns * 2]}), tokenizer)
    ((prompt, answer),) = exchanges(trainer, stored_documents(trainer))
    assert (prompt.tolist(), answer.tolist()) == ([*PROMPTS[0], kit.BOS], ANSWERS[0])


@pytest.mark.network
@pytest.mark.stackless
def test_another_tokenizer_is_named_although_no_tokenizer_makes_the_short_answers_likely():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    answers = ["walrus", "quasar", "ledger", "tulip"] * 2
    data = Dataset.from_list([{"prompt": f"Row {n} is", "completion": f" {word}"} for n, word in enumerate(answers)])
    for source, expected in ((name, []), (real.SMOLLM, ["tokenizer_mismatch"])):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        tokenizer.pad_token = tokenizer.eos_token
        assert found(sft(model, data, tokenizer).check()) == expected


@pytest.mark.network
@pytest.mark.stackless
def test_a_real_encoder_decoder_model():
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
    pairs = sorted(real.questions_and_answers()[:200], key=lambda pair: len(pair[0]))[:24]

    def check(name, by=0):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        questions, answers = (tokenizer(list(texts))["input_ids"] for texts in zip(*pairs, strict=True))
        init = {"processing_class": tokenizer, "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer)}
        return found(kit.make(model=model, data=rows(questions, answers[by:] + answers[:by]), init=init).check())

    assert check("google/flan-t5-small") == []
    assert check("distilbert/distilbert-base-uncased") == ["tokenizer_mismatch"]
    assert check("google/flan-t5-small", by=7) == ["answers_unrelated"]


@pytest.mark.network
@pytest.mark.stackless
def test_a_real_masked_model():
    model = transformers.AutoModelForMaskedLM.from_pretrained("distilbert/distilbert-base-uncased")

    def check(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        data = [{"input_ids": tokenizer.encode(question)} for question, _ in real.questions_and_answers()[:16]]
        init = {"processing_class": tokenizer, "data_collator": transformers.DataCollatorForLanguageModeling(tokenizer)}
        return found(kit.make(model=model, data=data, init=init).check())

    assert check("google-bert/bert-base-cased") == ["tokenizer_mismatch"]
    assert check("distilbert/distilbert-base-uncased") == []
