"""Where a script has code of its own, the guard follows it or steps aside. `test_differential` has more of the kind."""

import functools
import math
import threading
from pathlib import Path

import pytest
import torch
import transformers
from datasets import Dataset
from peft import PrefixTuningConfig, PromptEncoderConfig, PromptTuningConfig, get_peft_model

import kit
from kit.faults import On, break_weights_at, finite, history, poisoned, same_run, stream, trained
from robust_trainer import TrainingFault
from robust_trainer.upstream import user_code

SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 6}
BEST = SAVING | {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}


def rows(ids=(5, 6, 7, 8, 2), labels=None, count=16, **columns):
    return Dataset.from_list([{"input_ids": list(ids), "labels": list(labels or ids), **columns}] * count)


def as_stock(make_model=kit.causal_lm, cls=None, **settings):
    runs = [
        trained(model=make_model(), cls=cls and cls(kit.trainer_class("Trainer", stock)), stock=stock, **settings)
        for stock in (True, False)
    ]
    same_run(*runs)
    return runs[1]


def test_a_function_is_judged_by_where_it_runs_not_by_its_name():
    upstreams = transformers.Trainer.compute_loss
    disguised = functools.wraps(upstreams)(lambda *args: upstreams(*args))
    assert list(map(user_code.is_users, (upstreams, functools.partial(upstreams), kit.make().train))) == [False] * 3
    assert (
        list(map(user_code.is_users, (disguised, functools.partial(disguised), torch.no_grad()(disguised))))
        == [True] * 3
    )


@pytest.mark.parametrize("event", ["train_begin", "epoch_begin", "step_begin"])
@pytest.mark.parametrize("form", [lambda data: data, stream], ids=["stored", "stream"])
def test_the_model_is_judged_after_the_callbacks(event, form):
    def resize_to(size):
        return On(**{event: lambda model, **_: model.resize_token_embeddings(size, mean_resizing=False)})

    data = form(rows([5, 65, 7, 2]))
    assert "malformed_row" not in kit.alarms(as_stock(data=data, callbacks=[resize_to(66)]))
    with pytest.raises(TrainingFault, match="malformed_row"):
        trained(data=data, callbacks=[resize_to(64)])


def test_a_crash_of_the_collator_is_explained_also_where_the_checks_wait_for_a_callback():
    data = Dataset.from_list([{"input_ids": [5, None, 2], "labels": [5, 6, 2]}] * 8)
    with pytest.raises(TrainingFault, match="holds None"):
        trained(data=data, callbacks=[On(step_begin=lambda **_: None)])


def with_loss_function():
    model = kit.causal_lm()
    model.loss_function = functools.partial(model.loss_function, ignore_index=-1)
    return model


def with_soft_tokens():
    model = kit.causal_lm()
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: args[0] % 64)
    return model


def with_own_forward():
    model = kit.causal_lm()
    forward = model.forward
    model.forward = functools.wraps(forward)(lambda labels, **kwargs: forward(labels=labels.clamp(max=63), **kwargs))
    return model


def mending(base):
    class Mending(base):
        def get_batch_samples(self, *args):
            batches, count = super().get_batch_samples(*args)
            return [{**batch, "labels": batch["labels"].clamp(max=63)} for batch in batches], count

    return Mending


UNREAD = {
    "the first label": {"data": rows(labels=[999, 6, 7, 8, 2])},
    "another ignore index": {"data": rows(labels=[5, -1, 7, 8, 2]), "make_model": with_loss_function},
    "ids that a hook maps": {"data": rows([5, 70, 7, 8, 2], [5, 6, 7, 8, 2]), "make_model": with_soft_tokens},
    "labels that forward maps": {"data": rows(labels=[5, 70, 7, 8, 2]), "make_model": with_own_forward},
    "labels that a subclass maps": {"data": rows(labels=[5, 70, 7, 8, 2]), "cls": mending},
    "labels beside shift_labels": {
        "data": rows(labels=[5, 70, 7, 8, 2], shift_labels=[6, 7, 8, 2, -100]),
        "remove_unused_columns": False,
    },
    "a column that the model ignores": {"data": rows(token_type_ids=[0, 0]), "remove_unused_columns": False},
    "labels under smoothing": {"data": rows(labels=[5, -1, 7, 8, 2]), "label_smoothing_factor": 0.1},
}


@pytest.mark.parametrize("settings", UNREAD.values(), ids=UNREAD)
def test_a_value_that_stock_can_train_on_is_no_error(settings):
    trainer = as_stock(**settings, init={"data_collator": transformers.default_data_collator})
    assert trainer.state.global_step == 4


@pytest.mark.parametrize(("steps", "reached"), [(2, False), (3, True)])
def test_a_streamed_row_that_was_only_read_ahead_is_no_error(steps, reached):
    data = stream(Dataset.from_list([*rows(count=8), *rows([5, 99, 7, 8, 2], count=8)]))
    if reached:
        with pytest.raises(TrainingFault, match="row 8 of the training stream"):
            trained(data=data, max_steps=steps)
    else:
        assert [each.severity for each in kit.incidents(as_stock(data=data, max_steps=steps), "malformed_row")] == [
            "warning"
        ]


def test_training_never_calls_the_scripts_collator_for_a_probe():
    def run(stock):
        calls, trainer = (
            [],
            kit.make("SFTTrainer", stock=stock, model=kit.causal_lm("bloom"), packing=True, max_length=32),
        )
        collate = trainer.data_collator
        trainer.data_collator = lambda batch: (calls.append(1), collate(batch))[1]
        trainer.train()
        return trainer, len(calls)

    (_, theirs), (trainer, ours) = run(True), run(False)
    assert ours == theirs and any("own collator" in each.message for each in kit.said(trainer))
    assert "packing_leak" in [each.code for each in trainer.check()]


@pytest.mark.parametrize("kind", ["buffer", "frozen", "new parameter"])
def test_an_infinity_is_by_design_whenever_it_appears_and_a_nan_is_not(kind):
    def run(value):
        model = kit.causal_lm()
        model.register_buffer("buffer", torch.zeros(2))
        model.frozen = torch.nn.Parameter(torch.zeros(2), requires_grad=False)

        def fill(state, **_):
            if state.global_step == 3 and kind == "new parameter":
                model.extra = torch.nn.Parameter(torch.full((2,), value))
            elif state.global_step == 3:
                getattr(model, kind).data.fill_(value)

        return trained(model=model, callbacks=[On(step_end=fill)], **SAVING)

    assert kit.said(run(-math.inf)) == [] and Path("out/checkpoint-6").is_dir()
    with pytest.raises(TrainingFault, match="non_finite_weights"):
        run(math.nan)


def test_a_trainable_mask_stays_by_design_when_its_model_is_renamed():
    model = kit.causal_lm()
    model.transitions = torch.nn.Parameter(torch.tensor([0.0, -math.inf]))
    trainer = trained(model=model)
    trainer.model = torch.nn.ModuleDict({"inner": model})
    trainer.save_model("wrapped")
    assert kit.said(trainer) == [] and list(Path("wrapped").glob("*.safetensors"))


def test_gradients_whose_norm_only_overflows_are_finite():
    def huge():
        model = kit.causal_lm()
        model.lm_head.weight.register_hook(lambda grad: grad.sign() * 1e30)
        return model

    trainer = as_stock(huge, optim="sgd", learning_rate=1e-33, max_grad_norm=0.0)
    assert not kit.incidents(trainer, "step_skipped")


def test_statistics_that_a_callback_adds_are_kept_out_of_a_skipped_step():
    def add(state, model, **_):
        if state.global_step == 2:
            norm = model.model.statistics = torch.nn.BatchNorm1d(9, affine=False)
            model.model.norm.register_forward_hook(lambda _, __, output: norm(output))

    trainer = kit.make(cls=poisoned("Trainer", {4}), init={"callbacks": [On(step_end=add)]})
    states = history(trainer)
    trainer.train()
    assert kit.same(states[2][0], states[3][0]) and states[3][0]["model.statistics.num_batches_tracked"] == 1


def test_a_rebuilt_optimizer_is_contained():
    def rebuild(state, **_):
        if state.global_step == 2:
            trainer.optimizer = trainer.lr_scheduler = None
            trainer.create_optimizer_and_scheduler(6)
            trainer.optimizer = trainer.accelerator.prepare(trainer.optimizer)

    trainer = kit.make(cls=poisoned("Trainer", {4}), init={"callbacks": [On(step_end=rebuild)]}, max_steps=6)
    trainer.train()
    assert finite(trainer) and kit.alarms(trainer) == ["step_skipped"]


class Waves(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.spectral = torch.nn.Linear(4, 1, dtype=torch.complex64)

    def forward(self, x, labels):
        return {"loss": (self.spectral(x.to(torch.complex64)).abs().squeeze(-1) - labels).pow(2).mean()}


def test_complex_weights_are_contained_and_scanned():
    def run(**settings):
        data = [{"x": torch.full((4,), float(row)), "labels": 1.0} for row in range(16)]
        return trained(model=Waves(), data=data, init={"processing_class": None}, optim="adamw_torch", **settings)

    trainer = run(cls=poisoned("Trainer", {2}))
    assert finite(trainer) and kit.alarms(trainer) == ["step_skipped"]
    with pytest.raises(TrainingFault, match=r"spectral\.bias"):
        run(callbacks=[break_weights_at(4, complex(0, math.nan))])


def test_a_weight_outside_the_model_is_scanned_and_may_be_the_only_one_trained():
    def run(callbacks=()):
        scale = torch.nn.Parameter(torch.ones(()))
        loss = lambda outputs, labels, **_: (outputs.logits * scale - 1).pow(2).mean()  # noqa: E731
        init = {"optimizers": (torch.optim.Adam([scale]), None), "compute_loss_func": loss}
        return trained(model=kit.causal_lm().requires_grad_(False), init=init, callbacks=callbacks)

    assert kit.alarms(run()) == []
    spoil = On(step_end=lambda optimizer, **_: optimizer.param_groups[0]["params"][0].data.fill_(math.nan))
    with pytest.raises(TrainingFault, match="outside the model"):
        run([spoil])


def test_no_update_is_called_withheld_when_the_script_has_applied_it():
    def step_early(model, **_):
        for weight in model.parameters():
            weight.data.sub_(weight.grad, alpha=1e-3)

    trainer = kit.make(cls=poisoned("Trainer", {2}), init={"callbacks": [On(pre_optimizer_step=step_early)]})
    with pytest.raises(TrainingFault, match="non_finite_weights"):
        trainer.train()
    (skipped,) = kit.incidents(trainer, "step_skipped")
    assert "withheld" not in skipped.message and "changed no weight" not in skipped.message


PROMPTS = {
    "p-tuning": (functools.partial(PromptEncoderConfig, encoder_hidden_size=8), True),
    "projected prefix": (functools.partial(PrefixTuningConfig, prefix_projection=True, encoder_hidden_size=8), True),
    "prefix": (PrefixTuningConfig, False),
    "prompt": (PromptTuningConfig, False),
}


@pytest.mark.parametrize(("config", "lost"), PROMPTS.values(), ids=PROMPTS)
def test_an_encoder_that_no_checkpoint_restores_is_named_at_the_start(config, lost):
    def run(**settings):
        model = get_peft_model(kit.causal_lm(), config(task_type="CAUSAL_LM", num_virtual_tokens=2))
        return trained(model=model, init={"eval_dataset": kit.dataset("Trainer", 8)}, **settings)

    assert [(each.severity, each.step) for each in kit.incidents(run(**SAVING), "resume_incomplete")] == [
        ("warning", 0)
    ] * lost
    assert kit.alarms(run()) == []


def test_p_tuning_is_not_thrown_away_after_its_last_step():
    model = get_peft_model(kit.causal_lm(), PROMPTS["p-tuning"][0](task_type="CAUSAL_LM", num_virtual_tokens=2))
    trainer = trained(model=model, init={"eval_dataset": kit.dataset("Trainer", 8)}, greater_is_better=True, **BEST)
    assert trainer.state.global_step == 6 and kit.said(trainer)[0].step == 0


def test_a_hook_on_loading_is_neither_fired_again_nor_undone():
    def run(stock):
        model, calls = kit.causal_lm(), []
        model.register_load_state_dict_post_hook(lambda *_: model.lm_head.weight.data.mul_(0.5) is None or None)
        model.register_state_dict_pre_hook(lambda *_: calls.append(1))
        init = {"eval_dataset": kit.dataset("Trainer", 8)}
        return kit.weights(trained(stock=stock, model=model, init=init, output_dir=str(stock), **BEST)), len(calls)

    assert kit.same(run(True), run(False))


@pytest.mark.parametrize(("head_rate", "alarms"), [(1e-2, []), (0.0, ["weights_unchanged"])])
def test_a_backbone_at_rate_0_is_on_purpose(head_rate, alarms):
    model = kit.causal_lm(vocab_size=64, intermediate_size=512)
    groups = [{"params": model.model.parameters(), "lr": 0.0}, {"params": model.lm_head.parameters(), "lr": head_rate}]
    assert kit.alarms(trained(model=model, init={"optimizers": (torch.optim.AdamW(groups), None)})) == alarms


def test_trainers_in_threads_rotate_their_own_checkpoints_and_leave_no_patch():
    def patchable():
        modules = transformers.trainer, transformers.trainer_utils
        return [vars(each) | {"__warningregistry__": None} for each in modules]  # Python adds that at a first warning

    settings = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "max_steps": 20}
    trainers = [kit.make(stock=name == "stock", output_dir=name, **settings) for name in ("one", "two", "stock")]
    trained(output_dir="first", **SAVING)
    before, threads = patchable(), [threading.Thread(target=each.train) for each in trainers]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert [[path.name for path in Path(each.args.output_dir).glob("check*")] for each in trainers] == [
        ["checkpoint-20"]
    ] * 3
    assert patchable() == before


def test_a_subclass_behind_the_mixin_may_give_train_parameters_of_its_own():
    from robust_trainer.trainers import guarded

    class Staged(transformers.Trainer):
        def train(self, stage, previous=None):
            self.stage = stage
            return super().train(resume_from_checkpoint=previous)

    kit.make(cls=guarded(Staged), **SAVING).train("first")
    trainer = kit.make(cls=guarded(Staged), **SAVING)
    trainer.train("second", "out/checkpoint-6")
    assert (trainer.stage, [each.code for each in kit.said(trainer)]) == ("second", ["already_finished"])
