"""The wordings of `no_training_steps`, `no_supervised_tokens` and `nothing_to_learn`, which several places can find."""

from ..incidents import TRAINING_SET, Incident, finding
from ..runtime.text import quoted

_CHECK_FILTERS = "Check the filters and the split that produced it"


def no_step_in_log() -> Incident:
    """For a run whose log shows that it took no step."""
    return finding(
        "no_training_steps",
        "the run took no step, so the model is as it was loaded.\nCheck that train() was called and that the data "
        "fills one batch: dataloader_drop_last, and GRPO and RLOO always, drop a short one.",
    )


def no_rows_for_constructor() -> Incident:
    """For a trainer that cannot even be built without a training row."""
    return finding("no_training_steps", f"the training set has 0 rows. {_CHECK_FILTERS}.", rows=0, rows_needed=1)


def no_rows() -> Incident:
    """For an empty training set."""
    return _no_batch(f". {_CHECK_FILTERS}", rows=0, rows_needed=1)


def too_few_prompts(rows: int | None, *, generation_batch_size: int, num_generations: int) -> Incident:
    """For GRPO and RLOO, which always drop a generation batch that is short."""
    needed = generation_batch_size // num_generations
    why = (
        f", and one generation batch needs {needed} prompts (generation_batch_size {generation_batch_size} / "
        f"num_generations {num_generations}).\nAdd prompts, or lower per_device_train_batch_size, "
        "gradient_accumulation_steps or generation_batch_size"
    )
    return _no_batch(why, rows=rows, rows_needed=needed)


def only_batch_dropped(rows: int | None, *, rows_needed: int, is_packed: bool) -> Incident:
    """For a training set that is smaller than one batch, under `dataloader_drop_last`."""
    when = " after packing" if is_packed else ""
    why = (
        f"{when}, and dataloader_drop_last=True drops a batch of fewer than {rows_needed} rows.\n"
        "Set dataloader_drop_last=False, lower per_device_train_batch_size, or add data"
    )
    return _no_batch(why, rows=rows, rows_needed=rows_needed)


def loader_is_empty(rows: int | None) -> Incident:
    """For a loader that gives no batch, for no reason that the arguments show."""
    why = ", with 0 batches in the loader. Check its filters and sampler, and that nothing has used it up"
    return _no_batch(why, rows=rows, rows_needed=1)


def _no_batch(why: str, *, rows: int | None, rows_needed: int) -> Incident:
    """`rows` is `None` for a stream."""
    if rows is None:
        state = "the training stream ended before its first batch"
    elif rows == 1:
        state = "the training set has 1 row"
    else:
        state = f"the training set has {rows} rows"
    message = f"not one training step can be taken: {state}{why}."
    return finding("no_training_steps", message, rows=rows, rows_needed=rows_needed)


def all_labels_cut_off(*, rows: int, emptied: bool, max_length: int | None, suggested_max_length: int) -> Incident:
    """For a training set in which truncation has taken every label. If `emptied`, TRL then dropped every row."""
    dropped = ", and all the rows were dropped" if emptied else ""
    return finding(
        "no_supervised_tokens",
        f"{TRAINING_SET} has no label to learn from: in each of its {rows:,} rows the prompt, or other masked text, "
        f"fills max_length={max_length}, so every supervised token was cut off{dropped}.\n"
        f"max_length={suggested_max_length} would keep 99% of the rows whole.",
        cause="truncation",
        rows=rows,
        emptied=emptied,
        max_length=max_length,
        suggested_max_length=suggested_max_length,
    )


def all_labels_masked(*, rows: int, emptied: bool, labels_first_tokens: bool) -> Incident:
    """For a training set that had no label to predict even before truncation."""
    state = "every token is masked"
    if labels_first_tokens:
        state = "only first tokens are labelled, and nothing predicts those"
    return finding(
        "no_supervised_tokens",
        f"{TRAINING_SET} has no label to learn from: in its {rows:,} rows, {state}.\n"
        "A label of -100, or a 0 in completion_mask or assistant_masks, takes a token out of the loss. "
        "Check the code that builds them, and that the texts are not empty.",
        cause="masked",
        rows=rows,
        emptied=emptied,
    )


def no_label_column(advice: str) -> Incident:
    """For a training set from which no labels reach the model at all."""
    message = (
        f"{TRAINING_SET} has no column named 'labels', and the collator makes none, so there is no loss.\n{advice}"
    )
    return finding("no_supervised_tokens", message, cause="column")


def no_labels_in_batches(rows: int, *, is_certain: bool) -> Incident:
    """For batches without a label. Unless it `is_certain` that the run has none, that is a warning."""
    found = finding(
        "no_supervised_tokens",
        f"none of the {rows:,} rows that have reached the model has a supervised token: all labels are -100.\n"
        "Check that the prompts leave room under max_length, and that the collator finds the responses.",
        cause="batches",
        rows=rows,
    )
    if is_certain:
        return found
    return found.with_severity("warning")


def zero_loss_in_log(step: int) -> Incident:
    """For a log in which the loss and the gradient norm are 0 from its first row, at `step`."""
    message = (
        "the loss and the gradient norm were exactly 0 throughout, so the run learnt nothing.\n"
        "Most likely every label is -100: check the response template, and that truncation leaves the answer."
    )
    return finding("no_supervised_tokens", message, step=step)


def one_class(where: str, *, count: int, label: float) -> Incident:
    """For a classifier whose `count` labels are all the same."""
    return finding(
        "nothing_to_learn",
        f"all {count:,} labels in {where} are {quoted(f'{label:g}')}, so the model can only learn to give "
        "that one class.\nCheck the code that makes the labels, and shuffle sorted data before you take a part.",
        cause="one class",
        label=label,
    )


def empty_answers(share: float) -> Incident:
    """For a training set in which this share of the answers hold nothing but their ending."""
    message = (
        f"about {share:.0%} of the answers in {TRAINING_SET} are empty, so the model learns to stop at once.\n"
        "Check the column that the answers are read from, and the code that formats the rows."
    )
    return finding("nothing_to_learn", message, cause="empty answers", share=share)


def texts_without_answers(share: float, cue: str) -> Incident:
    """For a training set in which this share of the texts end with `cue`, which asks for an answer."""
    message = (
        f"about {share:.0%} of the texts in {TRAINING_SET} end with {quoted(cue)}, so the model is taught no "
        "answers.\nCheck that the code which formats the rows fills each one's answer in, and is not the template for "
        "inference."
    )
    return finding("nothing_to_learn", message, cause="no answers", share=share)


def identical_answers(*, identical: int, pairs: int, max_length: int | None, by_truncation: bool) -> Incident:
    """For preference pairs whose two answers reach the model as the same tokens."""
    remedy = "Check the code that fills the two columns, and that the chat template keeps the answers."
    if by_truncation:
        remedy = f"They differ only past max_length={max_length}: raise it."
    message = (
        f"in {identical:,} of {pairs:,} pairs of {TRAINING_SET}, the chosen and the rejected answer reach the model as "
        f"identical tokens, so they teach nothing.\n{remedy}"
    )
    return finding("nothing_to_learn", message, cause="identical", share=identical / pairs)
