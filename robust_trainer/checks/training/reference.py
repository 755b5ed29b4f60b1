"""Finds a reference model that is not the policy with which RL or preference training starts.

The two are compared on one row, by their KL divergence for each token. The guard changes neither, because the user may
mean it. A reference from another checkpoint, a named adapter or another quantization gets only a note. Where the models
cannot be run, the KL of the first step is judged, unless dropout is on.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from ...data.expectations import is_stored
from ...data.sample import Document, spread, stored_documents
from ...incidents import Incident, defaults
from ...messages.check_skipped import CannotCheck, step_aside_on_error
from ...probes.first_loss import PLAIN_TEXT
from ...probes.reference import divergence
from ...probes.scoring import MOST_SCORED
from ...upstream.kinds import is_rl
from ...upstream.transformers import language_model, pretrained
from ...upstream.trl import chat, rl
from ...upstream.trl.reference import Reference, reference_of
from ..base import Check, Run, Step

# In nats for each token.
_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 1e-2
_LOGGED_TOLERANCE = 5e-2  # TRL's estimate rests on one sample for each position
_PROMPTS = 8


class StartingReference(Check):
    """Compares the two models before the first step. Where they cannot be run, it reads the first step's own KL."""

    name = "The check of the reference model"
    codes = defaults("reference_mismatch")
    follows_steps = False
    _has_trained = False

    def before_wrapping(self, run: Run) -> None:
        self._has_trained = run.steps_done > 0  # in an earlier train(), whose state upstream has not yet replaced

    def before_training(self, run: Run) -> Iterator[Incident]:
        reference = reference_of(run.trainer)
        if reference is None or run.rank != 0 or run.resumed or self._has_trained:
            return
        if not language_model.is_causal(run.model):
            raise CannotCheck("the model is no causal language model")
        try:
            kl = divergence(run.trainer, reference, _row(run, reference), run.is_rehearsal)
        except CannotCheck:
            if run.is_preview or not is_rl(run.trainer) or _has_noise(run, reference):
                raise
            self.follows_steps = True
            return
        if kl > _tolerance(run, reference):
            yield _finding(run, reference, kl)

    def on_step(self, run: Run, step: Step) -> Iterator[Incident]:
        self.follows_steps = False
        reference = reference_of(run.trainer)
        kl = rl.first_kl(run.trainer)
        if reference is not None and kl is not None and kl > _LOGGED_TOLERANCE:
            yield _finding(run, reference, kl)


def _row(run: Run, reference: Reference) -> Document:
    """The end of a training row, with a label on each token. Tokens that either model lacks are left out."""
    models = filter(None, (run.model, reference.model))
    size = min(language_model.vocabulary(model) or np.inf for model in models)
    ids = _tokens(run)
    ids = ids[ids < size]
    ids = np.concatenate([ids[:1], ids[1:][-MOST_SCORED:]])
    if len(ids) < 2:
        raise CannotCheck("no training row is long enough")
    return Document(ids=ids, labels=ids)


def _tokens(run: Run) -> np.ndarray:
    if not is_rl(run.trainer) and (documents := run.once(stored_documents)):
        return documents[0].ids
    with step_aside_on_error("the prompts could not be tokenized"):
        texts = []
        if is_stored(dataset := run.trainer.train_dataset):
            rows = chat.read(dataset, spread(len(dataset), _PROMPTS), ["prompt"])
            texts = [_prompt_text(run, row) for row in rows if row.get("prompt")]
        text = " ".join(texts) or PLAIN_TEXT
        return np.array(run.tokenizer.encode(text, verbose=False) if run.tokenizer else [], np.int64)


def _prompt_text(run: Run, row: chat.Row) -> str:
    if messages := chat.conversation(row):
        return chat.render(run.trainer, messages, row, as_prompt=True)
    return str(row["prompt"])


def _tolerance(run: Run, reference: Reference) -> float:
    models = filter(None, (run.model, reference.model))
    is_exact = all(weight.dtype == torch.float32 for model in models for weight in model.parameters())
    if is_exact and not run.args.bf16 and not run.args.fp16:
        return _TOLERANCE
    return _HALF_PRECISION_TOLERANCE


def _has_noise(run: Run, reference: Reference) -> bool:
    """Whether dropout would show in a first KL. That of a new adapter does not, since the adapter adds nothing yet."""
    config = language_model.base_model(run.model).config.get_text_config()
    if any(value for name, value in vars(config).items() if name.endswith("dropout")):
        return True
    ignores_adapters = reference == Reference()
    dropouts = (name for name, module in run.model.named_modules() if isinstance(module, nn.Dropout) and module.p)
    return any(not (ignores_adapters and "lora_dropout" in name) for name in dropouts)


def _is_quantized(model: nn.Module) -> bool:
    return bool(getattr(language_model.base_model(model), "is_quantized", False))


def _finding(run: Run, reference: Reference, kl: float) -> Incident:
    is_chosen = reference.is_named
    if reference.model is None and reference.adapter is None:
        cause = "It is the base model without the adapter, and the adapter already changes the predictions."
        remedy = "call model.merge_and_unload(), and train a new adapter on the result."
    elif reference.model is None:
        cause = f"It is the adapter {reference.adapter!r}."
        remedy = "load the same weights into both adapters, before you build the trainer."
    else:
        cause = "Its weights are not the policy's. TRL may have loaded it from the disk, without your changes."
        remedy = "save the policy with save_pretrained, load it from that folder, and pass no ref_model."
        origin = pretrained.origin(reference.model)
        if origin and origin != pretrained.origin(run.model):
            is_chosen = True
            cause = f"It was loaded from {origin}."
        elif _is_quantized(reference.model) != _is_quantized(run.model):
            is_chosen = True
            cause = "Only one of the two is quantized."
            remedy = "load both with the same quantization_config."
    finding = run.finding(
        "reference_mismatch",
        f"the reference model is not the policy that training starts from: their KL divergence is {kl:.2g} for each "
        f"token, where it should be 0. {cause} So training is held to another model than yours.\n"
        f"Unless you mean that, {remedy}",
        kl=kl,
    )
    return finding.with_severity("info") if is_chosen else finding
