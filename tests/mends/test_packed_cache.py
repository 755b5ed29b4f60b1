"""Flattened batches under the plain trainer, whose documents a cache joins in transformers 4."""

import pytest
import transformers

import kit
from kit.faults import same_run, trained
from robust_trainer.upstream.versions import TRANSFORMERS_5

pytestmark = pytest.mark.skipif(TRANSFORMERS_5, reason="it trains without a cache")


def flattened(use_cache=True, **settings):
    init = {"data_collator": transformers.DataCollatorWithFlattening(), "eval_dataset": kit.dataset("Trainer", 8, 1)}
    return trained(model=kit.causal_lm(use_cache=use_cache), init=init, max_steps=2, **settings)


def test_the_run_is_the_one_without_a_cache_and_the_saved_model_keeps_it():
    ours = flattened(save_strategy="steps", save_steps=2)
    sound = flattened(use_cache=False, stock=True)
    same_run(ours, sound)
    assert ours.evaluate()["eval_loss"] == sound.evaluate()["eval_loss"]
    assert [(each.code, each.is_mended) for each in kit.said(ours)] == [("packing_leak", True)]
    assert ours.model.config.use_cache and transformers.AutoConfig.from_pretrained("out/checkpoint-2").use_cache


def test_without_the_mend_it_is_a_warning():
    ours = flattened(guard={"mend": False})
    same_run(ours, flattened(stock=True))
    assert kit.alarms(ours) == ["packing_leak"]
    assert not kit.same(kit.weights(ours), kit.weights(flattened(use_cache=False, stock=True)))
