import pytest
import torch
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver

import kit
from robust_trainer.probes.no_trace import no_trace
from robust_trainer.upstream.torch.compiler import uncompiled


class Tagged(torch.Tensor):
    pass


def with_tagged_statistics():
    norm = nn.BatchNorm1d(4)
    norm.running_mean = norm.running_mean.as_subclass(Tagged)
    return norm


LAYERS = {
    "plain": lambda: nn.BatchNorm1d(4),
    "scripted": lambda: torch.jit.script(nn.BatchNorm1d(4)),
    "of a subclass of Tensor": with_tagged_statistics,
    "sized at the first call": PerChannelMinMaxObserver,
}


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_a_probe_leaves_the_buffers_as_they_were(make):
    model = nn.Sequential(make())
    buffers, values = list(model.buffers()), [each.clone() for each in model.buffers()]
    with no_trace(torch.device("cpu"), model=model):
        model(torch.arange(12.0).view(3, 4))
        assert not kit.same(list(model.buffers()), values)
    assert kit.same(list(model.buffers()), values) and list(map(id, model.buffers())) == list(map(id, buffers))


def test_compilation_is_back_in_whichever_order_two_probes_end():
    first, second = uncompiled(), uncompiled()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph.forward)(torch.ones(1))
    assert len(graphs) == 1
