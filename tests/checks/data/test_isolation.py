import random
from unittest import mock

import pytest
import torch
import transformers
from datasets import Dataset
from peft import LoraConfig

import kit
from kit.packers import bins, documents, write
from robust_trainer.checks.data import isolation
from robust_trainer.probes.influence import influence
from robust_trainer.upstream.versions import TRANSFORMERS_5

EXPERTS = {"num_experts_per_tok": 2, "hidden_size": 64, "intermediate_size": 128}
SIZES = {
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 128, "head_dim": 8},
    "mamba": {"state_size": 4},
}


class After(torch.nn.Module):
    """A layer of a model from the Hub. A script's own layer or hook would keep the probe from running."""

    __module__ = "transformers_modules.modeling"

    def __init__(self, inner, edit):
        super().__init__()
        self.inner, self.edit = inner, edit

    def forward(self, values):
        return self.edit(self, self.inner(values))


def sft(model, **settings):
    return kit.make("SFTTrainer", model=model, **{"packing": True, "max_length": 32} | settings)


def probe(trainer):
    """The probe's incidents, and how often it ran the model."""
    table = trainer.model.get_input_embeddings().weight
    look_up = mock.Mock(wraps=torch.nn.functional.embedding)

    def counted(*args, **kwargs):
        with mock.patch.object(torch.nn.functional, "embedding", look_up):
            return influence(*args, **kwargs)

    with mock.patch.object(isolation, "influence", counted):
        incidents = trainer.check()
    calls = [call for call in look_up.call_args_list if call.args[1] is table]
    return [each for each in incidents if each.code == "packing_leak" or "leak probe" in each.message], len(calls)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "mixtral", "qwen3_moe"])
def test_models_that_isolate_are_cleared(family, dtype):
    incidents, calls = probe(sft(kit.causal_lm(family, **SIZES.get(family, {})).to(dtype)))
    assert incidents == [] and calls in (2, 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["bloom", "mamba"])
def test_models_that_leak_are_caught(family, dtype):
    (incident,), _ = probe(sft(kit.causal_lm(family, **SIZES.get(family, {})).to(dtype)))
    assert (incident.code, incident.severity) == ("packing_leak", "warning")
    assert family in incident.details["model"].lower() and incident.details["relative_change"] > 0


def test_rounding_that_depends_on_the_other_document_is_no_leak():
    model = kit.causal_lm()
    model.model.norm = After(model.model.norm, lambda _, output: output + 0.1 * output.detach().mean())
    assert probe(sft(model)) == ([], 3)


@pytest.mark.parametrize("settings", [{"packing_strategy": "wrapped"}, {"packing": False}])
def test_nothing_runs_where_no_isolation_is_meant(settings):
    assert probe(sft(kit.causal_lm("bloom"), **settings)) == ([], 0)


def test_an_ignored_probe_does_not_run():
    assert probe(sft(kit.causal_lm("bloom"), guard={"severity": {"packing_leak": "ignore"}})) == ([], 0)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_padding_free_batches_and_flattening_are_probed(family):
    flattening = {"data_collator": transformers.DataCollatorWithFlattening()}
    for trainer in (
        sft(kit.causal_lm(family), packing=False, padding_free=True),
        kit.make(model=kit.causal_lm(family, use_cache=False), init=flattening),
    ):
        incidents, calls = probe(trainer)
        assert calls >= 2 and [each.code for each in incidents] == ["packing_leak"] * (family == "bloom")


def test_the_cache_setting_of_a_plain_trainer_counts():
    trainer = kit.make(init={"data_collator": transformers.DataCollatorWithFlattening()}, guard={"mend": False})
    incidents, _ = probe(trainer)
    assert ["use_cache=False" in each.message for each in incidents] == ([] if TRANSFORMERS_5 else [True])


@pytest.mark.parametrize(
    ("kind", "boundaries", "cause"),
    [
        ("SFTTrainer", "position_ids", "the collator drops them"),
        ("Trainer", "attention_mask", "two-dimensional attention_mask"),
        ("Trainer", "position_ids", None),
    ],
)
def test_rows_that_were_packed_elsewhere_are_probed(kind, boundaries, cause):
    rows = write(bins(documents(random.Random(0), count=16, vocabulary=60), 32), boundaries, 32)
    init = {"data_collator": transformers.default_data_collator} if kind == "Trainer" else {}
    incidents, calls = probe(
        kit.make(kind, model=kit.causal_lm(use_cache=False), data=Dataset.from_list(rows), init=init)
    )
    assert calls >= 2 and len(incidents) == bool(cause) and all(cause in each.message for each in incidents)


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_a_probed_run_equals_stock(family):
    def run(stock):
        model = kit.causal_lm(family, hidden_dropout=0.3)
        lora = LoraConfig(target_modules="all-linear", lora_dropout=0.3, task_type="CAUSAL_LM")
        trainer = sft(model, stock=stock, init={"peft_config": lora}, **kit.checkpointing(True))
        trainer.train()
        return trainer

    stock, guarded = run(True), run(False)
    assert kit.same(kit.weights(stock), kit.weights(guarded))
    assert kit.alarms(guarded) == ["packing_leak"] * (family == "bloom") and not kit.incidents(guarded, "check_skipped")


def test_the_probe_leaves_no_trace_and_runs_once():
    model = kit.causal_lm("bloom").train()

    def count(module, output):
        module.calls.add_(torch.rand(()) + random.random())
        module.passes += 1
        return output

    layer = model.transformer.ln_f = After(model.transformer.ln_f, count).eval()
    layer.register_buffer("calls", torch.zeros(()))
    layer.passes = 0
    trainer = sft(model)

    def state():
        return (
            [each.training for each in model.modules()],
            layer.passes,
            kit.weights(trainer),
            torch.get_rng_state(),
            random.getstate(),
        )

    before = state()
    incidents, _ = probe(trainer)
    assert kit.same(before, state()) and all(each.grad is None for each in model.parameters())
    assert probe(trainer) == (incidents, 0) and len(incidents) == 1


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda model: model.to("meta"), "not loaded"),
        (lambda model: setattr(model.lm_head.weight, "ds_id", 0), "partitioned"),
        (lambda model: setattr(model.model, "norm", After(model.model.norm, lambda *_: 1 / 0)), "ZeroDivisionError"),
        (lambda model: model.lm_head.register_forward_hook(lambda *_: 1 / 0), "would run a hook"),
        (lambda model: model.lm_head.weight.data.fill_(float("nan")), "not finite"),
    ],
)
def test_a_model_that_cannot_be_probed_is_said_so(spoil, reason):
    trainer = sft(kit.causal_lm())
    spoil(trainer.model)
    (incident,), _ = probe(trainer)
    assert incident.code == "check_skipped" and reason in incident.message


def test_each_remedy_ends_the_leak():
    """Those for a model that cannot isolate, for boundaries that the collator drops, and for a numbered mask."""

    def remedy(trainer):
        return [each.message.splitlines()[-1] for each in probe(trainer)[0]]

    def packed(boundaries, kind, **settings):
        rows = write(bins(documents(random.Random(0), count=16, vocabulary=60), 32), boundaries, 32)
        init = {"data_collator": transformers.default_data_collator} if kind == "Trainer" else {}
        return kit.make(kind, model=kit.causal_lm(use_cache=False), data=Dataset.from_list(rows), init=init, **settings)

    assert "without packing" in remedy(sft(kit.causal_lm("bloom")))[0]
    assert remedy(sft(kit.causal_lm("bloom"), packing=False)) == []
    assert "seq_lengths and set padding_free=True" in remedy(packed("position_ids", "SFTTrainer"))[0]
    assert remedy(packed("seq_lengths", "SFTTrainer", padding_free=True, max_length=None)) == []
    assert "passes position_ids and no mask" in remedy(packed("attention_mask", "Trainer"))[0]
    assert remedy(packed("position_ids", "Trainer")) == []
