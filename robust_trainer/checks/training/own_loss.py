"""In a rehearsal, calls the script's own loss with two counts. Unlike a real step, that shows the scale of any loss."""

from collections.abc import Iterator, Mapping
from typing import cast

from torch import Tensor

from ...incidents import Incident, defaults
from ...probes.batches import preview_batches
from ...probes.count import is_own_mean
from ...probes.excerpts import Inputs, labelled_excerpt
from ...probes.forward import forward_passes
from ...probes.no_trace import no_trace
from ...upstream.transformers import collation, training_loop
from ..base import Check, Run
from .judges import loss_scale


class OwnLoss(Check):
    """Yields `loss_misscaled` for a loss of the script's that is a micro-batch's own mean, and is added up."""

    name = "The rehearsal of the script's own loss"
    codes = defaults("loss_misscaled")

    def on_preview(self, run: Run) -> Iterator[Incident]:
        trainer = run.trainer
        batches = run.args.gradient_accumulation_steps
        # A loss may make collectives, and the ranks might not call it equally often.
        if not run.is_rehearsal or run.world_size > 1 or batches == 1:
            return
        if not collation.collates_labels(trainer) or not loss_scale.is_scripts_loss(run):
            return
        if not training_loop.adds_up_losses(trainer, num_items=1):
            return
        for batch in preview_batches(trainer, count=1):
            inputs = labelled_excerpt(batch, run.model) if isinstance(batch, Mapping) else None
            if inputs and _is_own_mean(run, inputs):
                yield loss_scale.too_large(run, batches, ranks=1)


def _is_own_mean(run: Run, inputs: Inputs) -> bool:
    trainer = run.trainer
    device = run.args.device
    with no_trace(device, trainer=trainer), forward_passes(trainer, is_rehearsal=True) as forward:

        def loss(rows: Inputs, count: Tensor) -> Tensor:
            return cast(Tensor, trainer.compute_loss(forward.model, forward.on_device(rows), num_items_in_batch=count))

        return is_own_mean(loss, inputs, device)
