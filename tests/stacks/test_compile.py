"""The probes under `torch.compile`."""

import pytest
import torch

import kit
from kit import planted
from kit.faults import same_run, trained


@pytest.fixture
def run(monkeypatch):
    for name in ("BACKEND", "MODE"):  # the arguments set these for the whole process
        monkeypatch.setenv(f"ACCELERATE_DYNAMO_{name}", "")
        monkeypatch.delenv(f"ACCELERATE_DYNAMO_{name}")

    def run(fault=None, **settings):
        compiling = {"torch_compile": True, "torch_compile_backend": "eager"}
        trainer = trained(model=planted.model(), **planted.settings(fault), **compiling, **settings)
        assert hasattr(trainer.model_wrapped, "_orig_mod")
        return trainer

    yield run
    torch.compiler.reset()


def test_a_pretrained_model_trains_as_under_stock_and_its_faults_are_named(run):
    stock = run(stock=True)
    ours = run()
    same_run(stock, ours)
    assert kit.said(ours) == []
    assert [planted.outcome(run(fault), fault) for fault in planted.CODES] == ["named", "named"]
