"""Compares a loss that is fused with the head, which makes no logits, with a plain cross-entropy of the logits."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...data.table import IGNORED
from ...incidents import Incident, defaults
from ...messages.check_skipped import step_aside_on_error
from ...probes.batches import preview_batches
from ...probes.excerpts import labelled_excerpt
from ...probes.forward import forward_passes
from ...upstream.transformers import language_model
from ...upstream.transformers.seams import Seams
from ...upstream.trl import fused_head
from ..base import Check, Run

_MOST_BATCHES = 8
_ROUNDINGS = 8  # of the largest logit, by which two ways to compute a log-probability may differ
_LEAST = 0.01  # nats; a smaller difference changes nothing that is learnt


class FusedLoss(Check):
    """Yields `loss_mismatch` if the fused head leaves out something that the model does to its logits."""

    name = "The check of the fused loss"
    codes = defaults("loss_mismatch")

    def on_start(self, run: Run, seams: Seams) -> None:
        self._batches = 0
        self.follows_steps = run.rank == 0 and fused_head.computes_loss(run.trainer)

    def on_batch(self, run: Run, batch: Any) -> Iterator[Incident]:
        self._batches += 1
        inputs = _sample(run, batch)
        self.follows_steps = inputs is None and self._batches < _MOST_BATCHES
        if inputs is not None:
            yield from _compare(run, inputs)

    def on_preview(self, run: Run) -> Iterator[Incident]:
        if fused_head.computes_loss(run.trainer):
            for batch in preview_batches(run.trainer, count=1):
                if inputs := _sample(run, batch):
                    yield from _compare(run, inputs)


def _sample(run: Run, batch: Any) -> dict[str, Any] | None:
    if not isinstance(batch, Mapping) or "shift_labels" in batch:
        return None
    inputs = labelled_excerpt(batch, run.model)
    if inputs is None or inputs["labels"][:, 1:].eq(IGNORED).all():
        return None
    return inputs


def _compare(run: Run, inputs: dict[str, Any]) -> Iterator[Incident]:
    with forward_passes(run.trainer, is_rehearsal=run.is_rehearsal) as forward:
        logits = forward.logits(inputs)
        output = forward.output(inputs | fused_head.SWITCH)
        epsilon = forward.epsilon()
    labels = inputs["labels"][0, 1:].to(logits.device)
    is_labelled = (labels >= 0) & (labels < logits.shape[-1])
    with step_aside_on_error("the fused head gives no log-probability for each label"):
        fused = output.log_probs[0, -len(labels) :].to(logits.device)[is_labelled].float()
        scores = logits[0, -len(labels) - 1 : -1][is_labelled].float()
        plain = -torch.nn.functional.cross_entropy(scores, labels[is_labelled], reduction="none")
    difference = float((fused - plain).abs().mean())
    if difference > max(_ROUNDINGS * epsilon * float(scores.amax(-1).abs().max()), _LEAST):
        model = type(language_model.base_model(run.model)).__name__
        yield run.finding(
            "loss_mismatch",
            f"the loss of SFTTrainer's fused head differs from the cross-entropy of the logits of {model} by "
            f"{difference:.2g} a token, so training improves another function than the one that generates.\n"
            "Have the loss computed from the logits: pass "
            "compute_loss_func=lambda outputs, labels, num_items_in_batch: "
            "model.loss_function(outputs.logits, labels, outputs.logits.shape[-1], num_items_in_batch).",
            model=model,
            difference=difference,
        )
