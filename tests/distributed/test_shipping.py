"""The saved model and the checks before it, under each engine."""

import math
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

import kit
from kit import architectures
from kit.faults import logged, lora
from kit.ranks import ENGINES, FSDP, gathered, make, on_two_ranks, rank, trained
from robust_trainer import Trainer
from robust_trainer.checkpoints.inspect import inspect

pytestmark = [pytest.mark.distributed, pytest.mark.skipif(torch.cuda.is_available(), reason="runs on CPU ranks")]
SAVING = {"save_strategy": "steps", "save_steps": 2}
NORM = "model.norm.weight"
NOTHING_KEPT_WHOLE = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10_000}


def run(engine, **settings):
    trainer = make(engine, **settings)
    if engine in FSDP:
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    trainer.train()
    trainer.save_model("final")
    dist.barrier()
    return trainer


def verdicts(trainer):
    """Those of the rank that writes the model."""
    skipped = [each for each in kit.incidents(trainer, "check_skipped") if "proof" in each.message]
    return gathered(kit.incidents(trainer, "saved_model_differs") + skipped)[0]


MODELS = {
    "tied": lambda: kit.causal_lm(tie_word_embeddings=True),
    "lora": lambda: peft.get_peft_model(kit.causal_lm(attention_bias=True), lora(bias="all")),
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("engine", ENGINES)
@on_two_ranks
def test_a_gathered_model_is_proved(engine, model):
    trainer = run(engine, model=model(), **SAVING)
    assert verdicts(trainer) == [] and kit.alarms(trainer) == []


@pytest.mark.parametrize("engine", ENGINES)
@on_two_ranks
def test_a_value_from_the_second_ranks_shard_that_is_altered(engine):
    model = kit.causal_lm()

    def save_pretrained(folder, write=model.save_pretrained, **kwargs):
        write(folder, **kwargs)
        file = f"{folder}/model.safetensors"
        tensors = {name: each.clone() for name, each in load_file(file).items()}
        tensors[NORM][-1] += 1
        save_file(tensors, file)

    model.save_pretrained = save_pretrained
    trainer = run(engine, model=model, **SAVING)
    assert [each.details["altered"] for each in verdicts(trainer)] == [[NORM]] * 3
    assert inspect(Path("out/checkpoint-4")).objection == "it does not hold the weights that were trained"
    assert load_file("final/unsaved_weights.safetensors")[NORM][-1] == pytest.approx(
        load_file("final/model.safetensors")[NORM][-1] - 1
    )
    assert rank() == 0 or len(kit.incidents(trainer, "saved_model_differs")) == 2  # a later save has no collective


@pytest.mark.parametrize("engine", ["fsdp2", "zero3"])
@on_two_ranks
def test_a_save_of_shards_in_place_of_the_weights(engine):
    class Ungathered(Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            if self.args.should_save:
                own = {name: getattr(each, "_local_tensor", each) for name, each in self.model.named_parameters()}
                self.model.config.save_pretrained(output_dir)
                save_file(
                    {name: each.detach().clone() for name, each in own.items()}, f"{output_dir}/model.safetensors"
                )

    (incident,) = verdicts(run(engine, cls=Ungathered, deepspeed={"zero_optimization": NOTHING_KEPT_WHOLE}))
    assert "model.embed_tokens.weight" in incident.details["altered"]


@on_two_ranks
def test_fsdp_with_a_sharded_state_dict_saves_no_model():
    trainer = make("fsdp2", **SAVING)
    plugin = trainer.accelerator.state.fsdp_plugin
    plugin.state_dict_config = plugin.optim_state_dict_config = None
    plugin.set_state_dict_type("SHARDED_STATE_DICT")
    trainer.train()
    assert kit.alarms(trainer) == []
    trainer.save_model("final")
    assert "FULL_STATE_DICT" in verdicts(trainer)[0].message


@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero3"])
@on_two_ranks
def test_weights_beside_an_adapter_are_announced_and_kept_whole(engine):
    model = peft.get_peft_model(kit.causal_lm(), lora())
    model.base_model.model.model.norm.requires_grad_(True)
    assert kit.alarms(run(engine, model=model))[0] == "weights_not_saved"
    (kept,) = load_file("final/unsaved_weights.safetensors").values()
    assert kept.shape == (16,) and kept.ne(1).all()


@pytest.mark.parametrize("engine", ["fsdp2", "zero3"])
@on_two_ranks
def test_a_changed_base_is_kept_whole_or_warned_of(engine):
    model = peft.get_peft_model(kit.causal_lm(), lora(init_lora_weights="pissa_niter_1"))
    base = {name: weight.detach().clone() for name, weight in model.named_parameters() if "base_layer" in name}
    trainer = run(engine, model=model, max_steps=1)
    (verdict,) = verdicts(trainer)
    assert kit.incidents(trainer, "weights_not_saved")[0].is_mended == (engine == "fsdp2")
    if engine == "fsdp2" or verdict.is_mended:
        assert kit.same(load_file("final/unsaved_weights.safetensors"), base)
    else:
        assert verdict.severity == "warning" and "model.unload()" in verdict.message


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@on_two_ranks
def test_layers_without_a_gradient(engine):
    model = kit.causal_lm()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out * 0)
    (incident,) = kit.incidents(trained(engine, model=model, max_steps=8), "weights_without_gradient")
    assert incident.severity == "warning" and "model.layers.0.mlp" in incident.details["modules"]


@pytest.mark.parametrize("engine", ["ddp", "zero2"])
@pytest.mark.parametrize("parts", [1, 2])
@on_two_ranks
def test_the_factor_of_a_misscaled_loss_counts_the_ranks(engine, parts):
    def mean(outputs, labels, num_items_in_batch=None):
        return cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    sound = trained(engine, gradient_accumulation_steps=parts)
    wrong = trained(engine, gradient_accumulation_steps=parts, init={"compute_loss_func": mean})
    (incident,) = kit.incidents(wrong, "loss_misscaled")
    assert incident.details["factor"] == 2 * parts
    assert logged(wrong, "loss")[0] / logged(sound, "loss")[0] == pytest.approx(2 * parts, rel=0.15)
    assert kit.incidents(sound, "loss_misscaled") == []


@pytest.mark.parametrize("engine", ["ddp", "zero2", "fsdp2"])
@on_two_ranks
def test_a_model_that_ignores_the_count_is_mended_or_named(engine):
    """Llama's classifier takes the count and ignores it."""
    data = architectures.rows("classification", 32)
    model = architectures.toy("classification", "llama")
    trainer = trained(engine, model=model, data=data, gradient_accumulation_steps=2, max_steps=2)
    (incident,) = kit.incidents(trainer, "loss_misscaled")
    assert incident.details["factor"] == 4 and incident.is_mended == (engine != "fsdp2")
    size = logged(trainer, "loss")[0] / math.log(model.config.num_labels)
    assert size == pytest.approx(1 if incident.is_mended else 4, rel=0.2)
