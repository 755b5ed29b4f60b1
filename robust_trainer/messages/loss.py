"""The wordings of `loss_misscaled` and `labels_shifted`, which a check, a mend or a rule over the log can find."""

from ..incidents import Incident, finding

_EFFECTS = {0: "repeat its input", 2: "predict the token after next"}


def count_ignored(author: str, batches: int, ranks: int, setting: str) -> Incident:
    """A loss of upstream's is a micro-batch's own mean. `setting` would have the trainer treat it as one."""
    factor = batches * ranks
    message = (
        f"{author} ignores num_items_in_batch, so with {_parts(batches, ranks)} stock training makes its loss and "
        f"gradients {factor} times too large.\nSet {setting} before training."
    )
    return finding("loss_misscaled", message, factor=factor)


def loss_too_large(author: str, batches: int, ranks: int, setting: str | None) -> Incident:
    """The means of micro-batches are added up. `author` computes the loss, and `setting` would have it divided."""
    factor = batches * ranks
    remedy = "Divide the summed loss by num_items_in_batch, or pass that on to the model"
    if setting:
        remedy += f", or set {setting}"
    message = (
        f"the loss and its gradients are {factor} times too large. {author} returns a micro-batch's own mean, and "
        f"with {_parts(batches, ranks)} the trainer adds those up, because it expects num_items_in_batch to be used.\n"
        f"{remedy}."
    )
    return finding("loss_misscaled", message, factor=factor)


def loss_too_small(author: str, batches: int, ranks: int) -> Incident:
    """The loss is divided once too often. Half is a common weight for one of two terms, so that is only a note."""
    divisor = batches * ranks
    remedies = []
    if batches > 1:
        remedies.append("Do not divide it by the accumulation steps, since that has been done")
    if ranks > 1:
        remedies.append("Multiply it by args.world_size, since num_items_in_batch counts the labels of all ranks")
    message = (
        f"the loss and its gradients are {divisor} times too small. With {_parts(batches, ranks)}, the labels of a "
        f"step have a weight of 1/{divisor} in all. {author} computes it.\n{'. '.join(remedies)}."
    )
    incident = finding("loss_misscaled", message, factor=1 / divisor)
    if divisor == 2:
        return incident.with_severity("info")
    return incident


def loss_is_mean_of_means(batches: int) -> Incident:
    """The loss has the right size, but weighs micro-batches alike and not tokens."""
    message = (
        f"the loss is the mean of {batches} micro-batches' means, so a token weighs more in a micro-batch that "
        "has fewer.\nTo weigh all alike, divide the sum of the tokens' losses by num_items_in_batch."
    )
    return finding("loss_misscaled", message, severity="info", factor=1)


def loss_is_multiple_of_evaluation(factor: int, evaluations: int, step: int, *, fits_batching: bool) -> Incident:
    """The training loss is `factor` times the evaluation loss. `fits_batching`: a sum over the step could do that."""
    if fits_batching:
        cause = (
            "The losses of a step's micro-batches or ranks are probably added up, not averaged, and the gradients "
            "with them. Divide the summed loss by num_items_in_batch."
        )
    else:
        cause = "That is not the number of accumulation steps or ranks, so the two may measure different things."
    message = (
        f"the training loss has stayed about {factor} times the evaluation loss, over {evaluations} evaluations."
        f"\n{cause}"
    )
    return finding("loss_misscaled", message, severity=None if fits_batching else "info", step=step, factor=factor)


def wrong_token_taught(offset: int, share: float, cause: str, remedy: str) -> Incident:
    """Each position is taught the token at `offset` from its own, and not the next one."""
    effect = _EFFECTS.get(offset, f"predict the token {abs(offset)} places {_side(offset, 'ahead', 'back')}")
    message = f"the model learns to {effect}, and not to predict the next token. {cause}.\n{remedy}."
    return finding("labels_shifted", message, direction=_side(offset - 1, "left", "right"), offset=offset, share=share)


def smoothing_does_not_shift(name: str) -> Incident:
    """Upstream's label smoothing shifts the labels only for the class names on its own list."""
    cause = f"Label smoothing shifts the labels only for the classes that transformers lists, and {name} is not one"
    return wrong_token_taught(0, 1.0, cause, "Set label_smoothing_factor=0")


def nothing_masked() -> Incident:
    """A masked language model is asked for the tokens that it reads."""
    message = (
        "the model learns to repeat its input, because every label is the token that it reads at that position.\n"
        "Mask the inputs, for example with DataCollatorForLanguageModeling(tokenizer, mlm=True)."
    )
    return finding("labels_shifted", message, direction="none", offset=0, share=1.0)


def masks_missed(offset: int, share: float) -> Incident:
    """The positions that a masked language model is taught stand beside the masked ones."""
    message = (
        f"the positions that are taught stand {abs(offset)} {_side(offset, 'before', 'after')} the masked ones, so the "
        "model does not learn to fill in a mask.\nA masked language model needs no shift: take it out of the labels "
        "and of the loss."
    )
    return finding("labels_shifted", message, direction=_side(offset, "left", "right"), offset=offset, share=share)


def _side(offset: int, if_positive: str, otherwise: str) -> str:
    return if_positive if offset > 0 else otherwise


def _parts(batches: int, ranks: int) -> str:
    parts = []
    if batches > 1:
        parts.append(f"{batches} accumulation steps")
    if ranks > 1:
        parts.append(f"{ranks} devices")
    return " on ".join(parts)
