"""The probes hold, or say that they step aside, under each engine."""

import copy

import pytest
import torch

import kit
from kit import planted, ranks

pytestmark = [pytest.mark.distributed, pytest.mark.skipif(torch.cuda.is_available(), reason="runs on CPU ranks")]
WHOLE = ["ddp", "zero2"]


@pytest.mark.parametrize("engine", [*WHOLE, *ranks.FSDP, "zero3"])
def test_a_pretrained_model_trains_as_under_stock_and_its_faults_are_not_passed_over(engine):
    models = [planted.model()]
    if engine == "ddp":
        models.append(planted.experts())

    def run(model, fault=None, **settings):
        return ranks.trained(engine, model=copy.deepcopy(model), **planted.settings(fault), **settings)

    def job(_):
        for model in models:
            stock = ranks.shards(run(model, stock=True))
            ours = run(model)
            assert kit.same(stock, ranks.shards(ours)) and kit.alarms(ours) == []
        outcomes = [planted.outcome(run(models[-1], fault), fault) for fault in planted.CODES]
        assert outcomes == ["named", "named" if engine in WHOLE else "stepped aside"]

    ranks.run(job)
