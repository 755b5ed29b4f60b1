"""With a tracker on, no text from the dataset reaches the console or `output_dir` through the guard."""

import contextlib
import json
import logging
import math
import os
import pickle
import random
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.integrations import CometCallback

import kit
from kit import ranks
from kit.faults import On, lora, poisoned, trained
from robust_trainer import Check, TrainingFault, cli
from robust_trainer.guard.privacy import without_data
from robust_trainer.incidents import finding
from robust_trainer.launch.check_only import vet
from robust_trainer.messages.check_skipped import check_skipped
from robust_trainer.runtime.text import quoted

with contextlib.suppress(ImportError):
    import wandb  # noqa: F401  # it hooks the streams at import, and a test that captures has others for a while

SECRET = "xyzzy"
ROWS = [f'{SECRET} said "{SECRET}" {number} {SECRET}' for number in range(16)]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Tracker(CometCallback):
    """Comet's callback without its client."""

    def __init__(self):
        pass

    def _nothing(self, *_, **__):
        pass

    on_train_begin = on_train_end = on_log = on_predict = _nothing


def tokenizer(template=CHATML, eos="<|im_end|>"):
    core = Tokenizer(models.BPE({each: at for at, each in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token=eos, model_input_names=["input_ids", "attention_mask"]
    )
    made.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    made.chat_template = template
    return made


def make(kind="SFTTrainer", data=None, tokens=None, init=None, model=None, **settings):
    tokens = tokens or tokenizer()
    ids = {"pad_token_id": tokens.pad_token_id, "eos_token_id": tokens.eos_token_id}
    model = model or kit.causal_lm(vocab_size=len(tokens), **ids)
    data = Dataset.from_dict({"text" if kind == "SFTTrainer" else "prompt": ROWS}) if data is None else data
    init = {"processing_class": tokens} | (init or {})
    return kit.make(kind, model=model, data=data, init=init, **{"max_steps": 2} | settings)


def chats(role="assistant", question="Well?"):
    turns = ([{"role": "user", "content": question}, {"role": role, "content": row}] for row in ROWS)
    return Dataset.from_dict({"messages": list(turns)})


def fail_on_a_row(*_, **__):
    try:
        raise KeyError(ROWS[0])
    except KeyError as error:
        raise ValueError(f'bad row:\n  File "{ROWS[0]}", line 1') from error


def skipped_step():
    return make(cls=poisoned("SFTTrainer", {1}))


def skipped_step_that_raises():
    return make(cls=poisoned("SFTTrainer", {1}), guard={"on_non_finite": "raise"})


def infinite_reward():
    tokens = tokenizer()
    tokens.batch_decode = lambda rows, **_: [ROWS[0]] * len(rows)  # a model that has learnt a row by heart
    tokens.decode = lambda ids, **_: ROWS[0]

    def reward(completions, **_):
        return [math.inf, *range(1, len(completions))]

    return make("GRPOTrainer", tokens=tokens, init={"reward_funcs": reward}, max_steps=1)


def dropped_turns():
    return make(data=chats(role=SECRET), tokens=tokenizer(CHATML.replace("messages", "messages if m.role == 'user'")))


def dropped_answers():
    return make(data=chats(), tokens=tokenizer(CHATML.replace("m.content", "m.content[:16]")))


def template_applied_twice():
    return make(data=chats(question=f"<|im_start|>user\n{ROWS[0]}<|im_end|>\n"))


def other_generation_prompt():
    template = CHATML.replace("%}<|im_start|>assistant", "%}<|im_start|>{{ messages[0].content[:5] }}")
    return make(data=chats(question=f"{SECRET}, is that what was said?"), tokens=tokenizer(template))


def other_stop_token():
    tokens = tokenizer(eos="</s>")
    ids = tokens([f"{row}<|im_end|>" for row in ROWS[:10]])["input_ids"]
    return make("Trainer", Dataset.from_dict({"input_ids": ids, "labels": ids}), tokens)


def untrainable_token():
    tokens = tokenizer()
    tokens.add_tokens([SECRET])
    model = kit.causal_lm(vocab_size=len(tokens))
    model.lm_head.weight.data[-1] = 0
    return make(tokens=tokens, model=model, init={"peft_config": lora()})


def one_class():
    model = transformers.AutoModelForSequenceClassification.from_config(kit.causal_lm(num_labels=7392).config)
    data = kit.dataset("Trainer").map(lambda _: {"labels": 7391}, remove_columns="labels")
    return kit.make(model=model, data=data, max_steps=1)


def own_check_that_quotes():
    class Quoting(Check):
        codes = {"odd_row": "error"}

        def before_training(self, run):
            yield run.finding("odd_row", f'row 0 is odd: text="{ROWS[0]}".', samples=ROWS[:2])

    return make(checks=[Quoting()])


def own_check_that_raises():
    return make(checks=[type("Broken", (Check,), {"before_training": fail_on_a_row})()])


def own_state_that_raises_under_strict():
    check = type("Broken", (Check,), {"state_dict": fail_on_a_row})()
    return make(checks=[check], guard={"strict": True}, save_strategy="steps", save_steps=1)


def file_that_a_row_names():
    return make(checks=[type("Opening", (Check,), {"before_training": lambda *_: Path(ROWS[0]).read_text()})()])


def replay_that_raises():
    class Fragile(poisoned("SFTTrainer", {1})):
        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            return fail_on_a_row() if self.state.global_step == 0 and self.calls[1] else loss

    return make(cls=Fragile)


def crash():
    return make(init={"callbacks": [On(step_end=fail_on_a_row)]})


def collator_that_raises():
    return make(init={"data_collator": fail_on_a_row})


def loss_that_raises():
    return make(cls=type("Failing", (kit.trainer_class("SFTTrainer"),), {"compute_loss": fail_on_a_row}))


def train(trainer):
    """Python prints the exception that ends a script. One that is not the guard's gets there under stock too."""
    try:
        with contextlib.suppress(ValueError):
            trainer.train()
    except TrainingFault as fault:
        traceback.print_exception(fault)
        print(pickle.loads(pickle.dumps(fault)), fault.incident.details)
    cli.main(["report", "out"])


def check(trainer):
    print(trainer.check(rehearse=True))


def run_check(trainer):
    vet(trainer, rehearse=True)


def broken(*values):
    return pytest.param(*values, marks=pytest.mark.breaks_a_check)


SWEEP = [
    (skipped_step, train, "step_skipped"),
    (skipped_step_that_raises, train, "step_skipped"),
    (infinite_reward, train, "non_finite_reward"),
    (dropped_turns, train, "template_drops_content"),
    (dropped_answers, train, "template_drops_content"),
    (template_applied_twice, train, "template_mismatch"),
    (other_generation_prompt, train, "template_mismatch"),
    (other_stop_token, train, "stop_token_mismatch"),
    (untrainable_token, train, "tokens_untrainable"),
    (one_class, train, "nothing_to_learn"),
    (own_check_that_quotes, train, "odd_row"),
    broken(own_check_that_raises, train, "check_skipped"),
    broken(own_state_that_raises_under_strict, train, "check_skipped"),
    broken(file_that_a_row_names, train, "check_skipped"),
    broken(replay_that_raises, train, "check_skipped"),
    (crash, train, "run_crashed"),
    (dropped_turns, check, "template_drops_content"),
    (loss_that_raises, check, "rehearsal_failed"),
    (dropped_turns, run_check, "template_drops_content"),
    (collator_that_raises, run_check, "check_skipped"),
    (loss_that_raises, run_check, "rehearsal_failed"),
]


@pytest.fixture
def exposed(capfd, caplog):
    """A function that gives all that has reached the console and the guard's files."""
    caplog.set_level(logging.INFO, "robust_trainer")

    def read():
        files = [file for file in Path("out").glob("*") if "incidents" in file.name or "robust_trainer" in file.name]
        return "\n".join([*capfd.readouterr(), caplog.text, *(file.read_text() for file in files)])

    return read


@pytest.mark.stackless
@pytest.mark.parametrize(("build", "use", "code"), SWEEP, ids=lambda value: getattr(value, "__name__", ""))
@pytest.mark.parametrize("tracked", [False, True], ids=["alone", "tracked"])
def test_data_is_quoted_only_without_a_tracker(build, use, code, tracked, exposed):
    secret = '"7391' if build is one_class else SECRET
    trainer = build()
    trainer.add_callback(On(incident=lambda incident, **_: print(repr(incident))))
    if tracked:
        trainer.add_callback(Tracker())
    use(trainer)
    text = exposed()
    assert code in text
    assert (secret in text) == (not tracked)
    if use is train:
        assert secret in repr(kit.incidents(trainer, code))


@pytest.mark.stackless
def test_the_rows_and_the_keys_stay():
    trainer = skipped_step()
    trainer.add_callback(Tracker())
    trainer.train()
    (incident,) = kit.incidents(trainer, "step_skipped")
    stored = json.loads(Path("out/incidents.jsonl").read_text().splitlines()[-1])
    assert stored["details"] == incident.details | {"samples": ["[left out]"] * 3}
    assert len(stored["details"]["dataset_rows"]) == 4 and "because a tracker is on" in stored["message"]


@pytest.mark.stackless
def test_what_an_earlier_attempt_quoted_leaves_the_folder():
    skipped_step().train()
    with Path("out/incidents.jsonl").open("a") as file:
        file.write(f'{{"message": "cut off in {SECRET}')
    trained("GRPOTrainer", init={"callbacks": [Tracker()]}, max_steps=1)
    text = Path("out/incidents.jsonl").read_text()
    assert SECRET not in text and "step_skipped" in text


@pytest.mark.stackless
def test_tensorboard_takes_neither_the_console_nor_the_folder(exposed):
    make(cls=poisoned("SFTTrainer", {1}), report_to="tensorboard").train()
    assert SECRET in exposed()


@pytest.mark.stackless
@pytest.mark.parametrize(
    ("library", "client", "is_on"),
    [
        ("clearml", SimpleNamespace(Task=SimpleNamespace(current_task=object)), True),
        ("clearml", SimpleNamespace(Task=SimpleNamespace(current_task=lambda: None)), False),
        ("swanlab", SimpleNamespace(), True),
        ("dvclive", SimpleNamespace(), True),
    ],
)
def test_a_tracker_that_the_script_starts_during_the_run(library, client, is_on, monkeypatch, exposed):
    trainer = skipped_step()
    trainer.add_callback(On(step_begin=lambda **_: monkeypatch.setitem(sys.modules, library, client)))
    trainer.train()
    assert (SECRET in exposed()) == (not is_on)


@pytest.mark.stackless
@pytest.mark.distributed
@ranks.on_two_ranks
def test_a_tracker_on_the_first_rank_holds_for_all():
    if ranks.rank() == 0:
        sys.modules["dvclive"] = SimpleNamespace()
    trainer = ranks.make("ddp", "SFTTrainer", cls=poisoned("SFTTrainer", {1}), guard={"on_non_finite": "raise"})
    with pytest.raises(TrainingFault, match="left out") as raised:
        trainer.train()
    assert trainer.incidents[-1].details["samples"][0] not in str(raised.value)


@pytest.mark.parametrize("started_by", ["report_to", "the script"])
def test_the_real_wandb_hears_of_the_fault_and_gets_no_row(started_by, monkeypatch, tmp_path):
    client = pytest.importorskip("wandb")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    if not (child := os.fork()):  # W&B starts threads and a service, which must not outlive the test
        try:
            logging.getLogger("robust_trainer").addHandler(logging.lastResort)
            if started_by == "the script":
                client.init()
            make(cls=poisoned("SFTTrainer", {1}), report_to="wandb" if started_by == "report_to" else "none").train()
            client.teardown()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    sent = b"".join(file.read_bytes() for file in Path("wandb").glob("offline*/**/*") if file.is_file())
    assert b"[step_skipped]" in sent and b"[left out]" in sent
    assert SECRET.encode() not in sent


@pytest.mark.stackless
def test_no_text_gets_past_the_marks():
    generator = random.Random(0)
    pieces = [SECRET, '"', "=", "\n", "\\", " ", ":", "a", '  File "', "\r", "Traceback (most recent call last):\n"]
    for _ in range(500):
        text = "".join(generator.choices(pieces, k=generator.randint(1, 120)))
        quoting = finding(
            "step_skipped", f'on_spike="skip" met {quoted(text)} and {quoted(text[::2])}.', samples=[text]
        )
        for incident in (quoting, check_skipped("Opening", OSError(text))):
            public = without_data(incident)
            assert SECRET not in repr(public)
            assert without_data(public) == public
        assert 'on_spike="skip"' in without_data(quoting).message
