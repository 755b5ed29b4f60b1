"""Judges whether a position that is taught the next token can see that token.

Only such positions are tried, so a prefix or an image whose tokens attend both ways by design draws nothing.
"""

from collections.abc import Iterator

from torch import Tensor

from ....incidents import Incident
from ....messages.check_skipped import CannotCheck
from ....probes import excerpts
from ....probes.excerpts import Inputs
from ....probes.forward import forward_passes
from ....probes.influence import Span, influence
from ....probes.lessons import Lesson
from ....upstream.transformers import language_model
from ...base import Run

_MOST = 0.75  # of the targets, the share that must be next tokens for that to be the objective
_CHANGED = 4  # tokens
_CAUSAL_SETTINGS = {"is_causal": True, "causal": True, "use_bidirectional_attention": False}


def judge(run: Run, lesson: Lesson, inputs: Inputs | None) -> Iterator[Incident]:
    """`lesson` is that of the pass in which the model got `inputs`."""
    assert lesson.ids is not None
    is_seq2seq = language_model.is_seq2seq(run.model)
    length = excerpts.LENGTH if is_seq2seq else lesson.ids.shape[-1]
    ids = lesson.ids[:, :length]
    targets = lesson.targets[:, :length][:, :-1]
    is_taught_next = targets == ids[:, 1:]
    can_tell = is_taught_next & (ids[:, 1:] != ids[:, :-1])  # which leaves out the placeholders of an image
    if not can_tell.any() or is_taught_next.sum() < _MOST * targets.ge(0).sum():
        return
    if inputs is None:
        raise CannotCheck("what your compute_loss passes to the model is not known")
    if len(ids) != excerpts.count_rows(inputs):
        raise CannotCheck("the model predicts several streams of tokens")

    mask = inputs.get("attention_mask")
    if not is_seq2seq and isinstance(mask, Tensor) and mask.shape == ids.shape:
        is_text = mask.cpu() != 0
        can_tell &= is_text[:, :-1] & is_text[:, 1:]
    if not can_tell.any():
        return

    row = int(can_tell.sum(1).argmax())
    positions = can_tell[row].nonzero().flatten().tolist()
    watched = next(position for position in positions if position > positions[-1] - _CHANGED)
    if is_seq2seq:
        name = "decoder_input_ids"
        sample = excerpts.excerpt(inputs, run.model, row) | {name: ids[row : row + 1]}
        sample.pop("labels", None)
        end = ids.shape[1]
    else:
        name = "input_ids"
        if getattr(inputs.get(name), "shape", None) != ids.shape:
            raise CannotCheck("the model is not given input_ids")
        end = positions[-1] + 2
        sample = excerpts.excerpt(inputs, run.model, row, end)

    later = watched + 1 - end  # counted from the right
    with forward_passes(run.trainer, is_rehearsal=run.is_rehearsal) as forward:
        changed = sample | {name: _repeating(sample[name], later)}
        source = Span(row=0, positions=slice(later, None))
        change = influence(
            forward, sample, changed, source=source, watched=Span(row=0, positions=slice(later - 1, later))
        )
    if change is not None:
        model = type(language_model.base_model(run.model)).__name__
        yield run.finding(
            "attention_leak",
            f"{model} sees later tokens, among them the one that it is to predict: changing them moved a position's "
            f"logits by {100 * change:.2g}%. The loss will fall, and the model will not learn to generate.\n"
            f"{_remedy(run, sample)}.",
            model=model,
            relative_change=change,
        )


def _repeating(ids: Tensor, start: int) -> Tensor:
    """`ids` with the token before `start` in the place of all from there on."""
    changed = ids.clone()
    changed[:, start:] = ids[:, start - 1 : start]
    return changed


def _remedy(run: Run, inputs: Inputs) -> str:
    mask = inputs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim > 2:
        return "The batch's attention_mask is used as it is. Pass a two-dimensional one, or close it above the diagonal"
    base = language_model.base_model(run.model)
    config = base.config.get_text_config(decoder=True)
    for name, causal in _CAUSAL_SETTINGS.items():
        value = getattr(config, name, None)
        if value is not None and bool(value) != causal:
            return f"Load the model with {name}={causal}"
    has_encoder_layers = any(vars(module).get("is_decoder") is False for module in base.modules())
    if has_encoder_layers and not getattr(config, "is_decoder", True):
        return "Load the model with is_decoder=True"
    return 'Load it with attn_implementation="eager" if that is causal, or else train another architecture'
