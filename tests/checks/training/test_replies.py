"""The model's replies before and after training: where they go, and when they draw a warning."""

import json
import logging
import random
import shutil
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from datasets import Dataset
from transformers.integrations import CometCallback

import kit
import robust_trainer
from kit import heads
from kit.faults import On, same_run, stop_at, trained
from kit.pretrained import count, counter, words
from robust_trainer.checks.runner import built_in
from robust_trainer.cli import main
from robust_trainer.guard.privacy import private_files
from robust_trainer.probes.replies import loops
from robust_trainer.runtime.replies_file import REPLIES_FILE, Replies

OUT = Path("out")
SHORT = {"max_steps": 10}
LONG = {"max_steps": 50, "per_device_train_batch_size": 8, "logging_steps": 50}
CODE = "replies_degenerate"
# The toys that go wrong here on purpose also learn little, which would count as the cause.
ALONE = {"severity": {"not_learning": "ignore"}}


class Tracker(CometCallback):
    """Comet's callback without its client."""

    def __init__(self):
        pass

    def _nothing(self, *_, **__):
        pass

    on_train_begin = on_train_end = on_log = on_predict = _nothing


def exchanges(answer=lambda start: count(start + 2, 3), rows=240, seed=0):
    """Each prompt is a word of noise and two numbers. Its answer counts on."""
    rng = random.Random(seed)
    starts = [rng.randrange(60) for _ in range(rows)]
    prompts = [words([rng.randrange(4, 64), *count(start, 2)]) for start in starts]
    return Dataset.from_dict({"prompt": prompts, "completion": [f" {words(answer(start))}" for start in starts]})


def tokenized(data, end=(kit.EOS,)):
    prompts, answers = (kit.tokenizer()(list(data[name]))["input_ids"] for name in ("prompt", "completion"))
    pairs = list(zip(prompts, answers, strict=True))
    ids = [[*prompt, *answer, *end] for prompt, answer in pairs]
    labels = [[-100] * len(prompt) + [*answer, *end] for prompt, answer in pairs]
    return Dataset.from_dict({"input_ids": ids, "labels": labels})


def padded(model, data, **settings):
    init = {"data_collator": transformers.DataCollatorForSeq2Seq(kit.tokenizer())}
    return trained("Trainer", model=model, data=data, init=init, **LONG | {"guard": ALONE} | settings)


def faults(trainer):
    return [each.details["fault"] for each in kit.incidents(trainer, CODE)]


def greedy(model, prompt, tokens):
    """The reply as a user gets it."""
    inputs = kit.tokenizer()(prompt, return_tensors="pt")
    ids = model.eval().generate(**inputs, do_sample=False, max_new_tokens=tokens)[0].tolist()
    start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    return kit.tokenizer().decode([token for token in ids[start:] if token != kit.EOS])


def report(capsys, *options):
    capsys.readouterr()
    main(["report", "out", *options])
    return capsys.readouterr().out


def test_a_healthy_run_shows_its_replies_to_evaluation_prompts_and_is_quiet(capsys):
    held_out = exchanges(rows=16, seed=1)
    trainer = trained("SFTTrainer", model=counter(), data=exchanges(), init={"eval_dataset": held_out}, **LONG)
    assert faults(trainer) == []
    said = json.loads(report(capsys, "--json"))["replies"]
    wanted = {row["prompt"]: row["completion"].strip() for row in held_out}
    assert said["held_out"] and len(said["samples"]) == 4
    for sample in said["samples"]:
        assert sample["wanted"] == wanted[sample["prompt"]]
        assert sample["after"]["text"] == greedy(trainer.model, sample["prompt"], 32) != sample["before"]["text"]
        assert sample["before"]["text"] == greedy(counter(), sample["prompt"], sample["before"]["tokens"])
        assert not sample["before"]["stopped"]
    assert f"after:  {said['samples'][0]['after']['text']}" in report(capsys)
    assert REPLIES_FILE in private_files(OUT)


def test_generating_leaves_no_trace(caplog, monkeypatch):
    def run(**settings):
        model = kit.causal_lm(attention_dropout=0.1)
        model.generation_config.update(do_sample=True, temperature=0.7, max_length=7, cache_implementation="static")
        return trained("SFTTrainer", model=model, data=exchanges(), **kit.checkpointing(True), **SHORT, **settings)

    stock = run(stock=True)
    generator = torch.get_rng_state()
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        guarded = run()
    same_run(stock, guarded)
    assert torch.equal(generator, torch.get_rng_state())
    assert guarded.model.generation_config == stock.model.generation_config
    assert not hasattr(guarded.model, "_cache") and guarded.model.training == stock.model.training
    assert "max_new_tokens" not in caplog.text + str([each.message for each in caught])
    assert all(each.before and each.after for each in Replies.read(OUT).samples)


@pytest.mark.parametrize("kind", ["seq2seq", "DPO", "soft prompt", "own collator", "plain text"])
def test_each_kind_of_run_replies_as_its_model_does_for_a_user(kind):
    if kind == "seq2seq":
        data = Dataset.from_dict({"input_ids": [count(n, 2 + n % 3) for n in range(16)], "labels": [[9, 8, 2]] * 16})
        args = transformers.Seq2SeqTrainingArguments("out", use_cpu=True, report_to="none", save_strategy="no", **SHORT)
        collator = transformers.DataCollatorForSeq2Seq(kit.tokenizer())
        trainer = robust_trainer.Seq2SeqTrainer(heads.t5(), args, collator, data, processing_class=kit.tokenizer())
    elif kind == "DPO":
        trainer = heads.preferring("DPOTrainer", **SHORT)
    elif kind == "soft prompt":
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        trainer = kit.make(model=peft.get_peft_model(counter(), config), data=tokenized(exchanges()), **SHORT)
    elif kind == "own collator":
        init = {"data_collator": lambda rows: transformers.default_data_collator(rows)}
        trainer = kit.make(data=tokenized(exchanges()), init=init, **SHORT)
    else:
        trainer = kit.make("SFTTrainer", **SHORT)
    trainer.train()
    samples = Replies.read(OUT).samples
    assert len(samples) > 1 and faults(trainer) == []
    for sample in samples:
        assert sample.before and sample.wanted
        assert sample.after.text == greedy(trainer.model, sample.prompt, sample.after.tokens + sample.after.stopped)


@pytest.mark.parametrize("tag", ["", " w7"])
def test_a_chat_is_asked_as_its_template_asks(tag):
    tokenizer = kit.tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ 'w4' if m.role == 'user' else 'w5 w6' }} {{ m.content }} </s> {% endfor %}"
        f"{{% if add_generation_prompt %}}w5 w6{tag}{{% endif %}}"
    )
    turns = [[{"role": "user", "content": f"w{n}"}, {"role": "assistant", "content": "w8 w9"}] for n in range(10, 26)]
    trained("SFTTrainer", data=Dataset.from_dict({"messages": turns}), init={"processing_class": tokenizer}, **SHORT)
    sample = Replies.read(OUT).samples[0]
    assert (sample.prompt, sample.wanted) == (f"w4 w10 </s> w5 w6{tag}", "w8 w9")


@pytest.mark.stackless
def test_empty_answers_that_silence_the_model_and_filtering_them():
    data = exchanges(lambda start: [4 + start % 20, 50, 51, 52, 53])  # no first word is as likely as none
    data = heads.edited(data, range(240), prompt=lambda row: f"{row['prompt']} w63")
    data = heads.edited(data, range(0, 240, 3), completion=lambda _: "")
    trainer = padded(kit.causal_lm(), tokenized(data), learning_rate=2e-2)
    assert faults(trainer) == ["says nothing"] and "Filter out" in kit.incidents(trainer, CODE)[0].message
    unignored = padded(kit.causal_lm(), tokenized(data), learning_rate=2e-2, guard={})
    assert kit.alarms(unignored) == ["not_learning"]  # which is found in the same hook, and names the cause
    padded(kit.causal_lm(), tokenized(data.filter(lambda row: row["completion"])), learning_rate=2e-2)
    assert not any(each.after.is_empty for each in Replies.read(OUT).samples)


@pytest.mark.stackless
@pytest.mark.parametrize(("rare_one_in", "found"), [(2, ["always the same"]), (12, [])])
def test_one_reply_to_all_prompts_counts_only_if_the_data_has_no_such_answer(rare_one_in, found):
    held_out = tokenized(exchanges(lambda start: [10 + (start % rare_one_in == 0)], rows=16, seed=1))
    data = tokenized(exchanges(lambda _: [10]))
    data = heads.edited(data, range(0, 240, 5), **{n: lambda r, n=n: [*r[n][:3], 11, kit.EOS] for n in data.features})
    trainer = trained(data=data, init={"eval_dataset": held_out}, guard=ALONE, **LONG)
    assert {each.after.text for each in Replies.read(OUT).samples} == {"w10"}
    assert faults(trainer) == found


@pytest.mark.stackless
def test_an_adapter_that_cannot_teach_the_stop_token_and_training_the_head():
    def run(**more):
        config = peft.LoraConfig(r=1, target_modules=["q_proj"], task_type="CAUSAL_LM", **more)
        return padded(peft.get_peft_model(counter(), config), tokenized(exchanges()), learning_rate=3e-2)

    trainer = run()
    assert faults(trainer) == ["never stops"]
    assert "modules_to_save=['lm_head']" in kit.incidents(trainer, CODE)[0].message
    assert faults(run(modules_to_save=["lm_head"])) == []


@pytest.mark.stackless
def test_replies_that_the_limit_cuts_off_do_not_show_that_the_model_never_stops():
    data = tokenized(exchanges(lambda start: count(start % 10, 60 - start % 10)))
    trainer = padded(counter(), data)
    assert not any(each.after.stopped for each in Replies.read(OUT).samples) and faults(trainer) == []


@pytest.mark.stackless
def test_a_cause_that_was_named_is_not_told_again():
    data = tokenized(exchanges(lambda start: count(start + 2, 2 + start % 5)), end=())
    assert kit.alarms(padded(counter(), data)) == ["eos_not_supervised"]
    files = [check.__module__.rpartition(".")[2] for check in built_in()]
    assert files[-1] == "trained_replies"  # so it knows what all the others have found at the end


@pytest.mark.stackless
def test_a_model_that_has_learnt_to_loop():
    data = tokenized(exchanges(lambda _: [4, 9] * 20))
    held_out = tokenized(exchanges(lambda _: [4, 9] * 3, rows=16, seed=1))
    trainer = trained(model=counter(), data=data, init={"eval_dataset": held_out}, guard=ALONE, **LONG)
    assert faults(trainer) == ["repeats itself"]
    assert faults(trained(model=counter(), data=data, guard=ALONE, **LONG)) == []  # the wanted answers loop too
    assert loops([9, 8, *[4, 5, 6] * 5]) and not loops([*count(0, 20), 4, 4, 4, 4]) and not loops([4] * 5)


@pytest.mark.stackless
def test_rows_of_noise_draw_no_warning_about_the_replies():
    rng = random.Random(1)
    data = exchanges(lambda _: [rng.randrange(4, 64)])
    assert faults(padded(kit.causal_lm(), tokenized(data))) == []
    assert len({each.after.text for each in Replies.read(OUT).samples}) == 1


@pytest.mark.stackless
def test_the_replies_before_training_survive_a_resume_and_no_other_run(capsys):
    settings = {"data": tokenized(exchanges()), "max_steps": 12, "save_strategy": "steps", "save_steps": 6}
    trained(model=counter(), callbacks=[stop_at(6)], **settings)
    first = Replies.read(OUT).samples
    assert all(each.before and not each.after for each in first)
    assert first[0].prompt not in (OUT / "checkpoint-6/robust_trainer_state.json").read_text()
    trained(model=counter(), resume=True, **settings)
    second = Replies.read(OUT).samples
    assert [each.before for each in second] == [each.before for each in first] and all(each.after for each in second)
    trained(max_steps=2)
    assert json.loads(report(capsys, "--json"))["replies"] is None


@pytest.mark.stackless
@pytest.mark.parametrize("settings", [{"max_steps": 9}, {"guard": {"samples": "off"}, **SHORT}])
def test_a_very_short_run_and_one_that_wants_none_generate_nothing(settings):
    trained(**settings)
    assert not (OUT / REPLIES_FILE).exists()


@pytest.mark.stackless
def test_a_users_hook_is_not_called_for_the_replies():
    calls = []
    model = kit.causal_lm()
    model.register_forward_hook(lambda *_: calls.append(1))
    trainer = trained(model=model, **SHORT)
    assert len(calls) == 10 and any("replies" in each.message for each in kit.incidents(trainer, "check_skipped"))


@pytest.mark.stackless
def test_a_tracker_finds_no_text_in_the_folder(capsys):
    trained(**SHORT)
    prompt = Replies.read(OUT).samples[0].prompt
    assert prompt in (OUT / REPLIES_FILE).read_text()
    for steps in (2, 10):  # the first clears the earlier run's file, and the second writes its own
        trained(max_steps=steps, callbacks=[Tracker()])
        assert prompt not in (OUT / REPLIES_FILE).read_text()
        assert {each.after.text for each in Replies.read(OUT).samples} == {""}
    assert 'samples="tracker"' in report(capsys)


@pytest.mark.parametrize("samples", ["file", "tracker"])
def test_tensorboard_gets_the_replies_only_if_asked(samples):
    pytest.importorskip("tensorboard")
    trained(report_to="tensorboard", guard={"samples": samples}, **SHORT)
    events = b"".join(file.read_bytes() for file in Path().rglob("events.out.*"))
    assert (Replies.read(OUT).samples[0].prompt.encode() in events) == (samples == "tracker") and events


@pytest.mark.stackless
def test_wandb_gets_a_table_and_no_further_step(monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(Path.cwd()))
    try:
        with wandb.init(mode="offline", settings=wandb.Settings(console="off")) as run:
            trainer = trained(report_to="wandb", guard={"samples": "tracker"}, **SHORT)
            assert run.step == len(trainer.state.log_history)
    finally:
        wandb.teardown()
    (table,) = Path("wandb").glob("offline-run-*/files/media/table/replies*")
    assert json.loads(table.read_text())["data"] == [list(row.values()) for row in Replies.read(OUT).table()]


@pytest.mark.stackless
def test_mlflow_and_trackio_get_a_table(monkeypatch):
    got = {}
    mlflow = SimpleNamespace(active_run=lambda: "a run", log_table=lambda data, artifact_file: got.update(mlflow=data))
    trackio = SimpleNamespace(
        context_vars=SimpleNamespace(current_run=SimpleNamespace(get=lambda: "a run")),
        Table=lambda dataframe: dataframe.to_dict("list"),
        log=got.update,
    )
    start = On(train_begin=lambda **_: monkeypatch.setitem(sys.modules, "mlflow", mlflow))
    step = On(train_begin=lambda **_: monkeypatch.setitem(sys.modules, "trackio", trackio))
    trained(guard={"samples": "tracker"}, callbacks=[start, step], **SHORT)
    assert got["mlflow"] == got["replies"]
    assert got["mlflow"]["prompt"] == [each.prompt for each in Replies.read(OUT).samples]


@pytest.mark.parametrize("kind", kit.RL_KINDS)
def test_rl_shows_the_extremes_of_its_first_and_last_rollout(kind, capsys):
    rollouts = []

    def reward(prompts, completions, **_):
        rewards = kit.varied_reward(completions)
        rollouts.append(list(zip(prompts, completions, rewards, strict=True)))
        return rewards

    settings = {"init": {"reward_funcs": reward}, "save_strategy": "steps", "save_steps": 5, **SHORT}
    trained(kind, callbacks=[stop_at(5)], **settings)
    trained(kind, resume=True, **settings)
    shown = Replies.read(OUT).rollouts
    assert [(each.step, each.rank) for each in shown] == [(1, "best"), (1, "worst"), (10, "best"), (10, "worst")]
    for each in shown:
        rollout = rollouts[each.step - 1]
        extreme = (max if each.rank == "best" else min)(reward for *_, reward in rollout)
        assert (each.prompt, each.completion, extreme) in rollout and each.reward == pytest.approx(extreme)
    assert len(rollouts) == 10 and "the worst of step 10" in report(capsys)


@pytest.mark.stackless
def test_a_users_text_stays_text_in_the_report_and_a_damaged_file_is_left_out(capsys):
    shutil.copytree(Path(__file__).parents[2] / "formats/1", OUT, ignore=shutil.ignore_patterns("[!_]*"))
    replies = Replies.read(OUT)
    replies.samples[0].after.text = "<script>\x1b[2J\nnext"
    replies.write(OUT)
    assert "<script>\\x1b[2J\\nnext" in report(capsys, "--html", "page.html")
    assert "<td>&lt;script&gt;\\x1b[2J\nnext" in Path("page.html").read_text()
    (OUT / REPLIES_FILE).write_text('{"format_version": 1, "run": "a", "samples": [3]}')
    assert "was left out, because it is damaged" in report(capsys)
