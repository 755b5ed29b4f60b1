"""Finds the NaNs that a model came with. Its infinities are by design, as in a mask or a CRF."""

from collections.abc import Iterator

from ...incidents import Incident, defaults
from ...messages import weights as weight_messages
from ...upstream.torch.tensors import named_weights
from ...weights.scan import SCAN, scan
from ..base import Check, Run


class StartingWeights(Check):
    """Scans the weights once before training, and reports trainable and frozen ones apart."""

    name = SCAN
    codes = defaults("non_finite_weights")

    def before_training(self, run: Run) -> Iterator[Incident]:
        tensors = named_weights(run.model)
        with_nan = [name for name, count in scan(tensors).items() if count.nan]
        for trainable in (True, False):
            if names := [name for name in with_nan if tensors[name].requires_grad == trainable]:
                yield run.finding_from(weight_messages.before_training(names=names, trainable=trainable))
