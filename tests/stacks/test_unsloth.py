"""The guards on Unsloth's own trainers."""

import math
import sys
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from unsloth.models import llama
from unsloth_zoo.dataset_utils import train_on_responses_only

import kit
from kit import planted
from kit.faults import MARK, break_weights_at, finite, logged, overflow_on_mark, same_run, trained
from kit.mishaps import at, saved_steps, small_device
from robust_trainer import TrainingFault
from robust_trainer.upstream import engines
from tests.launch.processes import RUN, call, write

SAVING = {"save_strategy": "steps", "save_steps": 2}
PACKING = {"packing": True, "max_length": 32}


def sft(**settings):
    return kit.make("SFTTrainer", **settings)


def pairs(*lengths):
    prompts = (" ".join(kit.sentences(1, row, ask, ask)) for row, (ask, _) in enumerate(lengths))
    answers = (" " + kit.sentences(1, -row - 99, reply, reply)[0] for row, (_, reply) in enumerate(lengths))
    return Dataset.from_dict({"prompt": list(prompts), "completion": list(answers)})


def turns(rows=16, marked=None, unanswered=()):
    """Texts in which "w4" opens the question, and "w5" the answer."""
    texts = [
        f"w4 w{10 + row} w{4 if row in unanswered else 5} w{30 + row} w{MARK if row == marked else 6}"
        for row in range(rows)
    ]
    return Dataset.from_dict({"text": texts})


def on_responses(trainer):
    return train_on_responses_only(trainer, instruction_part="w4", response_part="w5", num_proc=1)


@pytest.mark.parametrize("kind", kit.KINDS[1:])
def test_the_trainers_are_unsloths(kind):
    assert f"_Unsloth{kind}" in [cls.__name__ for cls in type(kit.make(kind)).__mro__]


@pytest.mark.parametrize(("kind", "settings"), [*((kind, {}) for kind in kit.KINDS), ("SFTTrainer", PACKING)])
def test_a_healthy_run_is_quiet_and_equal_to_stock(kind, settings):
    settings = settings | SAVING | {"eval_strategy": "epoch", "init": {"eval_dataset": kit.dataset(kind, 8, 1)}}
    stock, ours = trained(kind, stock=True, output_dir="stock", **settings), trained(kind, **settings)
    same_run(stock, ours)
    assert kit.said(ours) == []


@pytest.mark.parametrize("kind", kit.KINDS)
def test_a_step_is_skipped_or_healed(kind):
    def spoilt(times):
        """A NaN that is multiplied into the loss would not do: Unsloth's GRPO ignores the loss's own gradient."""
        trainer, left = kit.make(kind), iter(range(times))

        def spoil(gradient):
            return gradient * math.nan if trainer.state.global_step == 1 and next(left, None) is not None else gradient

        trainer.model.model.norm.weight.register_hook(spoil)
        trainer.train()
        return trainer

    skipped, healed = spoilt(99), spoilt(1)
    assert kit.alarms(skipped) == ["step_skipped"] and finite(skipped)
    assert logged(skipped, "frac_non_finite_grad") == [0, 1, 0, 0]
    assert kit.same(kit.weights(healed), kit.weights(trained(kind, stock=True)))


def test_a_rollback_and_a_resume():
    trainer = trained("SFTTrainer", guard={"max_rollbacks": 1}, callbacks=[break_weights_at(4)], max_steps=6, **SAVING)
    assert "rolled_back" in kit.alarms(trainer) and finite(trainer)
    whole = trained("SFTTrainer", output_dir="whole", **SAVING)
    resumed = trained("SFTTrainer", output_dir="whole", resume="whole/checkpoint-2", **SAVING)
    assert kit.same(kit.weights(whole), kit.weights(resumed)) and not kit.incidents(resumed, "check_skipped")


def test_an_exception_is_rescued():
    with pytest.raises(ZeroDivisionError):
        trained("SFTTrainer", callbacks=[at("step_begin", 3, lambda: 1 / 0)], save_strategy="steps")
    assert saved_steps() == [3]


def test_a_batch_that_does_not_fit_is_not_split_and_the_run_says_why():
    trainer = sft(save_strategy="steps")
    small_device(trainer.model, 1, when=lambda: trainer.state.global_step == 2)
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train()
    assert "Unsloth" in kit.incidents(trainer, "run_crashed")[0].message and saved_steps() == [2]


def test_a_corrupt_packing_is_found(monkeypatch):
    module = sys.modules["UnslothSFTTrainer"]
    pack = module.pack_dataset
    monkeypatch.setattr(module, "pack_dataset", lambda data, *a, **k: pack(data.select(range(1, len(data))), *a, **k))
    with pytest.raises(TrainingFault, match="packing_corrupt"):
        sft(**PACKING).train()


def test_a_packing_from_unsloths_cache_is_said_to_be_unproved(monkeypatch):
    monkeypatch.setenv("UNSLOTH_PACK_CACHE_DIR", "packs")
    first, second = (kit.said(sft(**PACKING).check()) for _ in range(2))
    assert first == [] and "not seen to pack" in second[0].message


@pytest.mark.parametrize("settings", [{}, {"padding_free": False}, {"packing": True}])
@pytest.mark.parametrize(
    ("lengths", "code"),
    [
        ([(4, 4)] * 16, None),
        ([(4, 4)] * 15 + [(4, 29)], None),
        ([(4, 4)] * 15 + [(4, 40)], "data_truncated"),
        ([(4, 4)] * 8 + [(4, 40)] * 8, "data_truncated"),
        ([(4, 4)] * 14 + [(40, 4)] * 2, "data_truncated"),
    ],
)
def test_truncation(lengths, code, settings):
    found = kit.said(sft(data=pairs(*lengths), max_length=32, **settings).check())
    assert [each.code for each in found] == [code] * bool(code)


def a_quarter_is_long(form):
    texts = [*kit.sentences(12, 0, 7, 7), *kit.sentences(4, 1, 95, 95)]
    if form == "messages":
        cells = [[{"role": "user", "content": text[:3]}, {"role": "assistant", "content": text[3:]}] for text in texts]
    elif form == "input_ids":
        cells = [[*ids, kit.EOS] for ids in kit.tokenizer()(texts)["input_ids"]]
    else:
        cells = texts
    return Dataset.from_dict({form: cells})


@pytest.mark.parametrize("form", ["text", "messages", "input_ids"])
def test_lost_tokens_are_measured_and_the_advised_length_keeps_them(form):
    def trainer(max_length):
        tokenizer = kit.tokenizer()
        tokenizer.chat_template = (
            "{% for m in messages %}{{ m.content }} {{ '</s>' if m.role == 'assistant' }}{% endfor %}"
        )
        return sft(data=a_quarter_is_long(form), max_length=max_length, init={"processing_class": tokenizer})

    (found,) = (each for each in trainer(32).check() if each.severity != "info")
    assert found.details["supervised_share_lost"] == pytest.approx(4 * 64 / (4 * 96 + 12 * 8))
    mended = trainer(found.details["suggested_max_length"])
    assert {each.severity for each in mended.check()} == {"info"}
    assert max(map(len, mended.train_dataset["input_ids"])) == 96


def test_a_formatting_func_is_not_called_again_and_the_run_says_what_is_unknown():
    calls = []

    def formatting_func(rows):
        calls.append(rows)
        return rows["words"] if isinstance(rows["words"], list) else [rows["words"]]

    trainer = sft(data=a_quarter_is_long("words"), max_length=32, init={"formatting_func": formatting_func})
    calls.clear()
    assert any("cannot be read again" in each.message for each in trainer.check()) and calls == []


@pytest.mark.parametrize(("length", "codes"), [(8, []), (9, ["data_truncated"])])
def test_truncation_of_tokenized_rows(length, codes):
    rows = kit.tokenizer()(kit.sentences(16, 0, length - 1, length - 1))["input_ids"]
    data = Dataset.from_dict({"input_ids": [[*row, kit.EOS] for row in rows]})
    assert [each.code for each in sft(data=data, max_length=8).check() if each.code == "data_truncated"] == codes


def test_a_token_outside_the_vocabulary_is_named():
    ids = kit.dataset("Trainer")["input_ids"][:]
    ids[21][3] = 999
    (found,) = kit.said(sft(data=Dataset.from_dict({"input_ids": ids})).check())
    assert (found.code, found.severity, found.details["dataset_rows"]) == ("malformed_row", "error", [21])


def test_copies_of_the_training_rows_in_the_evaluation():
    trainer = sft(init={"eval_dataset": kit.dataset("SFTTrainer", 8)}, eval_strategy="epoch")
    assert [each.code for each in kit.said(trainer.check())] == ["eval_overlap"]


def test_train_on_responses_only_is_judged_by_what_it_leaves():
    trainer = on_responses(sft(data=turns()))
    trainer.train()
    (summary,) = trainer.incidents
    assert summary.details["after"]["supervised_tokens"] == 16 * 3


@pytest.mark.parametrize(("unanswered", "rows"), [((), [9]), ((2,), None)])
def test_a_guilty_row_is_never_given_the_wrong_index(unanswered, rows):
    model, data = overflow_on_mark(kit.causal_lm()), turns(marked=9, unanswered=unanswered)
    trainer = on_responses(sft(model=model, data=data, padding_free=False))
    trainer.train()
    assert kit.incidents(trainer, "step_skipped")[0].details["dataset_rows"] == rows


@pytest.mark.parametrize("kind", kit.RL_KINDS)
def test_an_evaluation_is_no_rollout_of_training(kind):
    held_out = kit.dataset(kind, 8, 1)

    def reward(prompts, completions, **_):
        return [math.inf] * len(prompts) if prompts[0] in held_out["prompt"] else kit.varied_reward(completions)

    trainer = trained(
        kind, init={"eval_dataset": held_out, "reward_funcs": reward}, eval_strategy="steps", eval_steps=2
    )
    assert logged(trainer, "frac_non_finite_reward") == [0] * 4
    assert logged(trainer, "eval_frac_non_finite_reward") == [1] * 2


def test_no_probe_runs_unsloths_kernels(monkeypatch):
    trainer = sft(**PACKING)
    monkeypatch.setattr(
        type(trainer.model), "forward", llama.CausalLM_fast_forward(llama.LlamaModel_fast_forward_inference)
    )
    found = kit.said(trainer.check())
    assert all(each.code == "check_skipped" and "Unsloth compiles" in each.message for each in found)
    assert len(found) == 3 and "packing leak" in found[0].message  # then the first step's probes, and the fused loss


@pytest.mark.parametrize("has_kernels", [False, True])
def test_the_probes_hold_or_step_aside_on_a_pretrained_model(has_kernels, monkeypatch):
    """The kernels need a GPU, so the guard is only told that the model has them."""
    if has_kernels:
        monkeypatch.setattr("robust_trainer.upstream.unsloth.runs_forward", lambda _: True)

    def run(fault=None, **settings):
        return trained(model=planted.model(), **planted.settings(fault), **settings)

    stock = run(stock=True)
    ours = run()
    same_run(stock, ours)
    assert kit.alarms(ours) == []
    outcomes = [planted.outcome(run(fault), fault) for fault in planted.CODES]
    assert outcomes == ["named", "stepped aside" if has_kernels else "named"]


def test_its_own_fsdp_is_taken_for_a_sharded_run(monkeypatch):
    trainer = sft()
    assert engines.engine_of(trainer) is engines.SINGLE
    monkeypatch.setenv("UNSLOTH_FSDP2", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert engines.engine_of(trainer).sharded


def test_a_check_takes_no_step():
    source = """
        import tests.stacks.unsloth_on_cpu
        import kit

        trainer = kit.make("SFTTrainer", stock=True, save_strategy="steps", save_steps=1)
        trainer.train()
        trainer.save_model()
    """
    result = call(*RUN, "--check", write("job.py", source))
    assert result.returncode == 0 and result.stdout.endswith("Check passed.\n"), result.stderr
    assert list(Path("out").rglob("*")) == []
