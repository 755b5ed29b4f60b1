"""What a healthy step costs, in operations."""

import copy
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kit
from kit.counters import Syncs
from kit.faults import On
from robust_trainer.upstream.versions import HAS_NORM_METHOD
from robust_trainer.weights.scan import scan

FILTER_SYNCS = 2 * 2  # stock's NaN filter takes two for each micro-batch


class Operations(TorchDispatchMode):
    """Counts operations by whether they touch a gradient or a weight, and the elements that they allocate."""

    def __init__(self, model):
        super().__init__()
        self.model, self.counts = model, Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            touched = {each.data_ptr() for each in tree_leaves(args) if isinstance(each, torch.Tensor)}
            self.counts["gradients"] += any(
                p.grad is not None and p.grad.data_ptr() in touched for p in self.model.parameters()
            )
            self.counts["weights"] += any(p.data_ptr() in touched for p in self.model.parameters())
            self.counts["elements"] += sum(
                each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor)
            )
        return result


def cost_of_last_step(kind, stock, **settings):
    trainer = kit.make(kind, stock=stock, max_steps=12, gradient_accumulation_steps=2, logging_steps=100, **settings)
    modes = Syncs(), Operations(trainer.model)

    def switch(state, **_):
        for mode in modes if state.global_step == 11 else ():
            mode.__enter__()
        for mode in modes if state.global_step == 12 else ():
            mode.__exit__(None, None, None)

    trainer.add_callback(On(step_end=switch))
    trainer.train()
    return modes[1].counts + Counter(syncs=modes[0].count)


@pytest.mark.parametrize("kind", kit.KINDS)
def test_a_healthy_step_has_fewer_syncs_than_stocks_and_copies_nothing(kind):
    stock, ours = cost_of_last_step(kind, True), cost_of_last_step(kind, False)
    scans = kind in kit.RL_KINDS  # the one before the rollout
    assert stock["syncs"] and stock["gradients"]
    assert ours["syncs"] == stock["syncs"] - FILTER_SYNCS + 1 + scans
    assert ours["gradients"] == stock["gradients"]
    assert ours["weights"] == stock["weights"] + scans
    assert ours["elements"] - stock["elements"] < (400 if scans else 10)  # the model has 7,000, and a batch 36


def test_without_clipping_the_gradients_are_read_at_most_once():
    stock, ours = (cost_of_last_step("Trainer", stock, max_grad_norm=0) for stock in (True, False))
    assert ours["syncs"] == stock["syncs"] - FILTER_SYNCS + 1
    assert ours["gradients"] == stock["gradients"] + (not HAS_NORM_METHOD)


def widen(model):
    weight = model.model.norm.spare
    weight.data = torch.zeros(2 * len(weight))


EDITS = {
    "a layer is dropped": lambda model: model.model.layers.pop(1),
    "a module is added": lambda model: model.model.norm.add_module("more", torch.nn.Linear(3, 3)),
    "a module is replaced": lambda model: setattr(model, "aside", torch.nn.Embedding(3, 3)),
    "a parameter is added": lambda model: setattr(model.model, "more", torch.nn.Parameter(torch.ones(5))),
    "an empty place is filled": lambda model: setattr(model.lm_head, "bias", torch.nn.Parameter(torch.zeros(64))),
    "a parameter grows": widen,
    "parameters are tied": lambda model: setattr(model.model.norm, "spare", model.aside.weight),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_total_flos_is_stocks_when_a_callback_edits_the_model(edit):
    original = kit.causal_lm()
    original.aside = torch.nn.Linear(3, 3, bias=False).requires_grad_(False)
    original.model.norm.spare = torch.nn.Parameter(torch.zeros(9), requires_grad=False)

    def total(stock, at):
        trainer = kit.make(stock=stock, model=copy.deepcopy(original))
        trainer.add_callback(On(step_end=lambda state, model, **_: state.global_step == at and edit(model)))
        trainer.train()
        return trainer.state.total_flos

    assert total(stock=False, at=2) == total(stock=True, at=2) != total(stock=True, at=None)


def test_a_scan_takes_one_sync_and_no_copy():
    model = kit.causal_lm()
    tensors = dict(model.named_parameters(), mask=torch.tensor([0, -torch.inf]))
    baseline = scan(tensors, {})
    with Syncs() as syncs, Operations(model) as operations:
        assert scan(tensors, baseline) == {"mask": (0, 1)}
    assert (syncs.count, operations.counts["weights"]) == (1, 1)
    assert operations.counts["elements"] < 100
