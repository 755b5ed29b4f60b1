"""Finds the NaNs that a model came with. Its infinities are by design, as in a mask or a CRF."""

from collections.abc import Iterator

from ...incidents import NAMED, Incident, defaults, finding, listed
from ...upstream.torch.tensors import named_weights
from ...weights.scan import SCAN, scan
from ..base import Check, Run


class StartingWeights(Check):
    name = SCAN
    codes = defaults("non_finite_weights")

    def before_training(self, run: Run) -> Iterator[Incident]:
        tensors = named_weights(run.model)
        with_nan = [name for name, count in scan(tensors).items() if count.nan]
        for trainable in (True, False):
            if names := [name for name in with_nan if tensors[name].requires_grad == trainable]:
                yield finding(
                    "non_finite_weights",
                    f"before training, {'trainable' if trainable else 'frozen'} weights hold NaN: {listed(names)}.\n"
                    "The model came from a damaged checkpoint, or a new layer was never initialised. Load it anew.",
                    severity="error" if trainable else "warning",
                    tensors=names[:NAMED],
                    last_good_checkpoint=None,
                )
