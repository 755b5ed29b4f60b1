"""How far the reference of RL or preference training is from the policy, on one row and without dropout."""

import torch

from ..data.sample import Document
from ..messages.check_skipped import CannotCheck
from ..upstream.kinds import Trainer
from ..upstream.trl.reference import Reference, has_merged_adapters, switched_to
from .forward import forward_passes
from .scoring import log_probabilities


def divergence(trainer: Trainer, reference: Reference, row: Document, is_rehearsal: bool = False) -> float:
    """The mean KL divergence of the two models' predictions for the row's labels, in nats. It costs two passes."""
    if has_merged_adapters(trainer.model):
        raise CannotCheck("the model's adapters are merged into its weights")
    with forward_passes(trainer, is_rehearsal=is_rehearsal) as forward:
        policy = log_probabilities(forward, row)
    with forward_passes(trainer, is_rehearsal=is_rehearsal, model=reference.model) as forward:
        if reference.model is None:
            with switched_to(forward.model, reference.adapter):
                other = log_probabilities(forward, row)
        else:
            other = log_probabilities(forward, row).to(policy.device)
    shared = min(policy.shape[1], other.shape[1])  # one of them may have been resized
    policy = policy[:, :shared].log_softmax(-1)
    other = other[:, :shared].log_softmax(-1)
    terms = torch.where(policy.isfinite(), policy.exp() * (policy - other), 0)
    return float(terms.sum(-1).mean())
